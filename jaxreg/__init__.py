"""Regularized learning on JAX: any loss, a certificate with every fit, and fast sweeps."""

from jaxreg import _migrations, features, losses, plot
from jaxreg._analysis.best_subset import BestSubset, best_subset
from jaxreg._analysis.bias_variance import BiasVariance, bias_variance
from jaxreg._analysis.dimension import (
    InformationCriteria,
    effective_dim,
    information_criteria,
    ridge_lam,
)
from jaxreg._analysis.estimates import Inference
from jaxreg._analysis.inference import inference
from jaxreg._analysis.loo import LeaveOneOut, loo
from jaxreg._analysis.storage import load, save
from jaxreg._analysis.survival import SurvivalCurves, concordance, survival_curves
from jaxreg._analysis.tune import Tuning, tune
from jaxreg._core.module import static
from jaxreg._core.status import ConvergenceWarning, Status
from jaxreg._kernels.kernel import Kernel
from jaxreg._linear.fit import fit
from jaxreg._linear.results import Fit, Path
from jaxreg._linear.ridge import ridge
from jaxreg._penalties.balls import l1_ball, l2_ball
from jaxreg._penalties.concave import mcp, scad
from jaxreg._penalties.custom import custom_constraint, custom_penalty
from jaxreg._penalties.elementwise import box, elastic_net, l1, l2, nonnegative
from jaxreg._penalties.groups import group_lasso, multi_task, sparse_group_lasso
from jaxreg._penalties.k_sparse import k_sparse
from jaxreg._penalties.laws import check_penalty
from jaxreg._penalties.maps import compose, linear_constraint
from jaxreg._penalties.nuclear import nuclear_norm
from jaxreg._penalties.ordered import monotone, total_variation
from jaxreg._penalties.penalty import Penalty, on
from jaxreg._penalties.simplex import simplex
from jaxreg._penalties.slope import slope
from jaxreg._penalties.smooth import smooth
from jaxreg._penalties.tikhonov import tikhonov
from jaxreg._solvers.entry import Solution
from jaxreg._solvers.gradient import GradientDescent, ProjectedGradient, ProximalGradient
from jaxreg._solvers.lbfgs import LBFGS
from jaxreg._solvers.minimize import minimize, objective, optimality_residual
from jaxreg._solvers.optax_solver import Optax
from jaxreg._solvers.problem import Problem
from jaxreg._solvers.sgd import SGD
from jaxreg._solvers.solver import Solver
from jaxreg._solvers.splitting.primal_dual import PrimalDual
from jaxreg._solvers.svrg import SVRG
from jaxreg._solvers.transformations import proximal_adagrad, proximal_adam, proximal_sgd
from jaxreg._solvers.watch import History
from jaxreg._sweep.models.results import SolutionCV, SolutionPath
from jaxreg._sweep.models.sweeps import minimize_cv, minimize_path
from jaxreg._sweep.selection import CrossValidation
from jaxreg._sweep.splits import Bootstrap, Subsample
from jaxreg._sweep.sweeps import cross_validate, path
from jaxreg.losses._cox import survival

_migrations.restore_places()

__all__ = [
    "LBFGS",
    "SGD",
    "SVRG",
    "BestSubset",
    "BiasVariance",
    "Bootstrap",
    "ConvergenceWarning",
    "CrossValidation",
    "Fit",
    "GradientDescent",
    "History",
    "Inference",
    "InformationCriteria",
    "Kernel",
    "LeaveOneOut",
    "Optax",
    "Path",
    "Penalty",
    "PrimalDual",
    "Problem",
    "ProjectedGradient",
    "ProximalGradient",
    "Solution",
    "SolutionCV",
    "SolutionPath",
    "Solver",
    "Status",
    "Subsample",
    "SurvivalCurves",
    "Tuning",
    "best_subset",
    "bias_variance",
    "box",
    "check_penalty",
    "compose",
    "concordance",
    "cross_validate",
    "custom_constraint",
    "custom_penalty",
    "effective_dim",
    "elastic_net",
    "features",
    "fit",
    "group_lasso",
    "inference",
    "information_criteria",
    "k_sparse",
    "l1",
    "l1_ball",
    "l2",
    "l2_ball",
    "linear_constraint",
    "load",
    "loo",
    "losses",
    "mcp",
    "minimize",
    "minimize_cv",
    "minimize_path",
    "monotone",
    "multi_task",
    "nonnegative",
    "nuclear_norm",
    "objective",
    "on",
    "optimality_residual",
    "path",
    "plot",
    "proximal_adagrad",
    "proximal_adam",
    "proximal_sgd",
    "ridge",
    "ridge_lam",
    "save",
    "scad",
    "simplex",
    "slope",
    "smooth",
    "sparse_group_lasso",
    "static",
    "survival",
    "survival_curves",
    "tikhonov",
    "total_variation",
    "tune",
]
