"""Regularized learning on JAX: any loss, a certificate with every fit, and fast sweeps."""

from jaxreg import losses
from jaxreg._core.status import ConvergenceWarning, Status
from jaxreg._linear.fit import fit
from jaxreg._linear.results import Fit, Path
from jaxreg._linear.ridge import ridge
from jaxreg._penalties.balls import l1_ball, l2_ball
from jaxreg._penalties.elementwise import box, elastic_net, l1, l2, nonnegative
from jaxreg._penalties.penalty import Penalty, on
from jaxreg._solvers.gradient import GradientDescent, ProjectedGradient, ProximalGradient
from jaxreg._solvers.lbfgs import LBFGS
from jaxreg._solvers.loop import History
from jaxreg._solvers.minimize import Solution, minimize, objective
from jaxreg._solvers.sgd import SGD
from jaxreg._sweep.selection import CrossValidation
from jaxreg._sweep.splits import Bootstrap, Subsample
from jaxreg._sweep.sweeps import cross_validate, path

__all__ = [
    "LBFGS",
    "SGD",
    "Bootstrap",
    "ConvergenceWarning",
    "CrossValidation",
    "Fit",
    "GradientDescent",
    "History",
    "Path",
    "Penalty",
    "ProjectedGradient",
    "ProximalGradient",
    "Solution",
    "Status",
    "Subsample",
    "box",
    "cross_validate",
    "elastic_net",
    "fit",
    "l1",
    "l1_ball",
    "l2",
    "l2_ball",
    "losses",
    "minimize",
    "nonnegative",
    "objective",
    "on",
    "path",
    "ridge",
]
