"""Linear models whose penalty has no exact prox, solved by `PrimalDual`."""
