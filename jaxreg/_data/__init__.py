"""Reading X and y, and splitting their rows."""
