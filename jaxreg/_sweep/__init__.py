"""Sweeps over λ, grids, folds, resamples and targets."""
