"""Linear models: the choice of engine, `fit`, `ridge`, and their results."""
