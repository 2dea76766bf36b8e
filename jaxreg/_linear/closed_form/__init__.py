"""Ridge by decompositions, each of which serves every λ and target."""
