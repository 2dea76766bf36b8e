"""First-order solvers for any differentiable loss."""
