"""What all results share: a status, and a summary for a terminal and for a notebook."""

import html
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxreg._core.checks import is_traced
from jaxreg._core.module import Module
from jaxreg._core.status import Status

_LONGEST = 48  # characters of a label in a terminal


class Table(NamedTuple):
    """A table within a summary. Each row starts with its label. The header may be empty."""

    header: Sequence[Any]
    rows: Sequence[Sequence[Any]]
    caption: str = ""

    def __str__(self) -> str:
        body = [[_label(row[0]), *map(_cell, row[1:])] for row in self.rows]
        header = [" " * (k > 0) + _label(name) for k, name in enumerate(self.header)]
        cells = [header, *body] if header else body
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        return "\n".join([self.caption, *lines] if self.caption else lines)

    def as_html(self) -> str:
        header = "".join(_tag("th", _escaped(name)) for name in self.header)
        body = [
            _left("td", _escaped(row[0])) + "".join(_tag("td", _escaped(v)) for v in row[1:])
            for row in self.rows
        ]
        rows = "".join(_tag("tr", row) for row in [header, *body] if row)
        return _escaped(self.caption) + _tag("table", rows)


class Summarized(Module):
    """A result that prints as a summary."""

    def _summary(self) -> Mapping[str, Any]:
        """Values by their labels. A value may be a `Table`, and None is left out."""
        raise NotImplementedError

    def _shown(self) -> Mapping[str, Any] | None:
        """All that is printed, or None where the fields hold no numbers."""
        return None if is_traced(self) else self._summary()

    def __repr__(self) -> str:
        rows = self._shown()
        return super().__repr__() if rows is None else table(type(self).__name__, rows)

    def _repr_html_(self) -> str | None:
        if (rows := self._shown()) is None:
            return None
        cells = (
            _left("th", _escaped(name))
            + _left("td", value.as_html() if isinstance(value, Table) else _escaped(value))
            for name, value in rows.items()
            if value is not None
        )
        body = _tag("b", type(self).__name__) + _tag("table", "".join(_tag("tr", v) for v in cells))
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'  # so that $ stays text


class Certified(Summarized):
    """A result that says how each of its solves ended."""

    status: Any
    residual: Any

    @property
    def converged(self) -> Any:
        """Whether ``residual`` is within the tolerance, shaped like ``status``."""
        return self.status == int(Status.CONVERGED)

    def _shown(self) -> Mapping[str, Any] | None:
        if is_traced(self) or np.asarray(self.residual).dtype.kind != "f":
            return None
        return {**self._summary(), "status": describe(self.status, self.residual)}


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
    shown = {name: _text(value) for name, value in rows.items() if value is not None}
    indent = "\n" + " " * (width + 4)
    lines = [f"  {name:{width}}  " + text.replace("\n", indent) for name, text in shown.items()]
    return "\n".join([title, *lines])


def _text(value: Any) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:.6g}"
    with np.printoptions(precision=6, threshold=12, edgeitems=3):
        return str(value)


def _cell(value: Any) -> str:
    text = _text(value)
    return text if text.startswith("-") else f" {text}"


def _label(name: Any) -> str:
    """On one line, with no control codes. A long one keeps both ends, since a level comes last."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in _text(name))
    return (
        text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2 - 1]}…{text[-_LONGEST // 2 :]}"
    )


def _escaped(value: Any) -> str:
    return html.escape(_text(value)).replace("\n", "<br>")


def _tag(name: str, inner: str) -> str:
    return f"<{name}>{inner}</{name}>"


def _left(name: str, inner: str) -> str:
    return f'<{name} style="text-align: left; vertical-align: top">{inner}</{name}>'
