"""Paths and cross-validation of any model, by the solvers of `minimize`."""
