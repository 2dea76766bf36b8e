"""What follows from a fit: its degrees of freedom, leave-one-out error, and tuning."""
