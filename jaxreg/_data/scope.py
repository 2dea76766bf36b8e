"""Freezing the caller's values that a formula's code uses, so that later edits change nothing."""

import contextlib
import copy
import datetime
import dis
import site
import sysconfig
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeGuard

import narwhals.stable.v2 as nw
import numpy as np

_LIBRARIES = (
    str(Path(__file__).parents[1]),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
)
_TRUSTED = "builtins", "math", "numpy", "pandas", "scipy", "jaxreg"  # their functions keep no state


def is_data(value: object) -> bool:
    """Whether it is text, numbers or dates, in containers that a file gives back as they were."""
    if type(value) in (list, tuple, set, frozenset):
        return all(map(is_data, value))  # type: ignore[call-overload]
    if type(value) is dict:
        return is_data(list(value.items()))
    if nw.dependencies.is_pandas_series(value):
        is_plain = all(
            isinstance(v.dtype, np.dtype) or v.dtype == "str" for v in (value, value.index)
        )
        return is_plain and value.index.nlevels == 1 and is_data([value.to_numpy(), [*value.index]])
    if type(value) is np.ndarray:
        return value.dtype != object or all(map(is_data, value.flat))
    if isinstance(value, datetime.datetime):
        return value == value and not getattr(value, "nanosecond", 0)
    is_scalar = type(value) in (str, bytes, bool, int, float, datetime.date)
    return value is None or is_scalar or isinstance(value, np.generic)


def is_fixed(value: object) -> bool:
    """Whether it will do what it does now in any later session: data, or a library's function."""
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0] in _TRUSTED
    is_function = isinstance(value, types.FunctionType | type) or not hasattr(value, "__self__")
    library = str(getattr(value, "__module__", "")).partition(".")[0]
    is_builtin = isinstance(getattr(value, "__self__", None), types.ModuleType)
    is_trusted = callable(value) and (is_function or is_builtin) and library in _TRUSTED
    return is_trusted or isinstance(value, np.ufunc) or is_data(value)


def frozen(name: str, value: object) -> dict[str, Any]:
    """A copy of ``value``, and under keys such as ``"f: cap"`` the data that a function reads."""
    try:
        return {name: copy.deepcopy(value), **dict(_data_of(name, value, ()))}
    except (TypeError, copy.Error):  # a module or a handle, whose effect is checked at `predict`
        return {name: value}


def rebound(name: str, value: Any, scope: Mapping[str, Any], callers: tuple[Any, ...] = ()) -> Any:
    """A function of the caller's as one that reads the data which `frozen` put in ``scope``."""
    if not _is_own(value) or value in callers:
        return value
    own = {
        key: rebound(f"{name}: {key}", scope.get(f"{name}: {key}", now), scope, (*callers, value))
        for key, now in _variables(value).items()
    }
    cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
    function = types.FunctionType(
        value.__code__,
        value.__globals__ | {key: v for key, v in own.items() if key in _globals(value.__code__)},
        value.__name__,
        own["(defaults)"],
        tuple(types.CellType(own[key]) if key in own else cell for key, cell in cells),
    )
    function.__kwdefaults__ = own["(keywords)"]
    function.__dict__ = value.__dict__
    return function


def names_in(value: object) -> set[str]:
    """The names of the functions and attributes that a function of the caller's uses."""
    return (
        {name for code in _codes(value.__code__) for name in code.co_names}
        if _is_own(value)
        else set()
    )


def _data_of(name: str, value: Any, callers: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    if _is_own(value) and value not in callers:
        for key, each in _variables(value).items():
            if is_data(each):
                yield f"{name}: {key}", copy.deepcopy(each)
            yield from _data_of(f"{name}: {key}", each, (*callers, value))


def _is_own(value: object) -> TypeGuard[types.FunctionType]:
    if not isinstance(value, types.FunctionType):
        return False
    file = Path(value.__code__.co_filename)
    return not any(file.is_relative_to(library) for library in _LIBRARIES)


def _variables(function: types.FunctionType) -> dict[str, Any]:
    """What a function reads besides its arguments."""
    outside = function.__globals__
    found = {name: outside[name] for name in _globals(function.__code__) if name in outside}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            found[name] = cell.cell_contents
    return found | {"(defaults)": function.__defaults__, "(keywords)": function.__kwdefaults__}


def _globals(code: types.CodeType) -> list[str]:
    steps = (step for each in _codes(code) for step in dis.get_instructions(each))
    return [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    """A function's code, and that of the functions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)
