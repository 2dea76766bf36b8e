"""The immutable record that every jaxreg object is built on."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self, TypeAlias, TypeVar, dataclass_transform

import jax

PyTree: TypeAlias = Any
_Record = TypeVar("_Record")


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Mark a field of a `Solver` or a loss as structure, and not as a leaf of its pytree.

    Its value can then set a shape or a branch. It must be hashable, and a new one compiles anew.

    >>> class Repeated(jr.Solver):
    ...     times: int = jr.static(default=3)
    >>> jax.tree.leaves(Repeated())
    []
    """
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
class Module:
    """A frozen dataclass that is also a pytree.

    Unflattening skips ``__init__``, so the checks in ``__post_init__`` never see the tangents
    and placeholders that JAX passes through a tree.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        fixed = [f.name for f in fields if f.metadata.get("static")]
        moving = [f.name for f in fields if not f.metadata.get("static")]
        keys = [jax.tree_util.GetAttrKey(name) for name in moving]
        names = fixed + moving

        def flatten(self: Module) -> tuple[list[Any], tuple[Any, ...]]:
            values = vars(self)
            return [values[name] for name in moving], tuple([values[name] for name in fixed])

        def flatten_with_keys(self: Module) -> tuple[list[Any], tuple[Any, ...]]:
            children, structure = flatten(self)
            return list(zip(keys, children, strict=True)), structure

        def unflatten(structure: tuple[Any, ...], children: Iterable[Any]) -> Any:
            self = object.__new__(cls)
            vars(self).update(zip(names, (*structure, *children), strict=True))
            return self

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    @classmethod
    def _make(cls, fields: dict[str, Any]) -> Self:
        """An instance that keeps ``fields``, which must be all of them, without checking them."""
        self = object.__new__(cls)
        object.__setattr__(self, "__dict__", fields)
        return self

    def _replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed, without checking them."""
        return self._make(vars(self) | changes)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickle. A field that is newer than the pickle takes its default."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        defaults = {f.name: f.default for f in fields if f.default is not dataclasses.MISSING}
        vars(self).update(state | {k: v for k, v in defaults.items() if k not in state})

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def record(cls: type[_Record]) -> type[_Record]:
    """A dataclass for internal use, which only the type checker holds frozen.

    Each call makes several, and one that is frozen at run time takes five times as long to make.
    """
    return dataclasses.dataclass(cls)


def as_pytree(function: Any) -> Any:
    """Make a callable fit to be an argument of a compiled function, cached by its identity."""
    is_leaf = jax.tree_util.all_leaves([function])
    return jax.tree_util.Partial(function) if is_leaf else function
