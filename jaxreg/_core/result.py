"""What all results share: a status, and a readable printed form."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxreg._core.checks import is_traced
from jaxreg._core.module import Module
from jaxreg._core.status import Status


class Certified(Module):
    """A result that says how each of its solves ended."""

    status: Any
    residual: Any

    @property
    def converged(self) -> Any:
        """Whether ``residual`` is within the tolerance, shaped like ``status``."""
        return self.status == int(Status.CONVERGED)

    def _summary(self) -> Mapping[str, Any]:
        raise NotImplementedError

    def __repr__(self) -> str:
        if is_traced(self) or np.asarray(self.residual).dtype.kind != "f":
            return super().__repr__()
        rows = {**self._summary(), "status": describe(self.status, self.residual)}
        return table(type(self).__name__, rows)


def describe(status: Any, residual: Any) -> str:
    """Statuses and the worst residual, in words."""
    codes, counts = np.unique(status, return_counts=True)
    names = [Status(code).name.lower().replace("_", " ") for code in codes]
    if np.ndim(status) == 0:
        return f"{names[0]} (residual {float(residual):.1e})"
    tally = ", ".join(f"{count} {name}" for count, name in zip(counts, names, strict=True))
    return f"{tally} (largest residual {np.max(residual):.1e})"


def table(title: str, rows: Mapping[str, Any]) -> str:
    """A title over aligned rows. Rows whose value is None are left out."""
    width = max(map(len, rows))
    with np.printoptions(precision=6, threshold=12, edgeitems=3):
        shown = {
            name: f"{value:.6g}" if isinstance(value, float | np.floating) else str(value)
            for name, value in rows.items()
            if value is not None
        }
    indent = "\n" + " " * (width + 4)
    lines = [f"  {name:{width}}  " + text.replace("\n", indent) for name, text in shown.items()]
    return "\n".join([title, *lines])
