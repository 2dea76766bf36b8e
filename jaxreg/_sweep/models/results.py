"""The results of `minimize_path` and `minimize_cv`."""

from typing import Any

import jax
import numpy as np

from jaxreg._core.module import static
from jaxreg._core.result import Certified
from jaxreg._solvers.entry import Solution


class SolutionPath(Solution):
    """The result of `minimize_path`: a `Solution` whose arrays all have a first axis of λ.

    Attributes:
        lams: the values of λ, in the order given.
    """

    lams: Any = None

    def _at(self, index: Any) -> Solution:
        fields = {name: value for name, value in vars(self).items() if name != "lams"}
        solution: Solution = jax.tree.map(lambda values: values[index], Solution(**fields))
        return solution

    def _summary(self) -> dict[str, Any]:
        leaves = [np.reshape(leaf, (len(self.lams), -1)) for leaf in jax.tree.leaves(self.params)]
        counts = sum(np.count_nonzero(leaf, axis=1) for leaf in leaves)
        return {"lams": self.lams, "non-zero": counts, "value": self.value, "steps": self.steps}


class SolutionCV(Certified):
    """The result of `minimize_cv`.

    Attributes:
        mean: (λ,): the mean of the folds' scores, weighted by their held-out rows.
        se: its standard error, from the spread of the folds.
        scores: (fold, λ): each fold's score.
        status, residual: of each fold's fit, shaped like ``scores``.
        lam_min: the λ with the lowest mean score.
        lam_1se: the most regularizing λ within one standard error of it.
        best, best_1se: the `Solution` on all the rows at those two λ.
        path: the `SolutionPath` on all the rows.
        score: the score's name.
    """

    mean: Any
    se: Any
    scores: Any
    lam_min: Any
    lam_1se: Any
    best: Solution
    best_1se: Solution
    path: SolutionPath
    score: str = static()

    @property
    def lams(self) -> Any:
        """The λ grid, ``path.lams``."""
        return self.path.lams

    def _summary(self) -> dict[str, Any]:
        rows = {"score": f"{self.score}, over {len(self.scores)} folds", "lams": self.lams}
        for name in ("lam_min", "lam_1se"):
            rows[name] = lam = np.asarray(getattr(self, name))
            if lam.ndim == 0:
                k = np.argmin(np.abs(np.asarray(self.lams) - lam))
                rows[name] = f"{lam:.6g}: score {float(self.mean[k]):.6g} ± {float(self.se[k]):.2g}"
        return rows
