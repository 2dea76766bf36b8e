"""What a solver provides."""

from jaxreg._solvers.minimize import checked_solver, step_budget
from jaxreg._solvers.problem import Solver

__all__ = ["Solver", "checked_solver", "step_budget"]
