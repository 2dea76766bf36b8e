"""`PrimalDual`: sums of penalties that have no exact prox together."""
