"""What a JAX program would ask of a GPU: its kernels, their operations and bytes, and its waits.

The program is lowered for CUDA, and its StableHLO is read. How often each loop and branch runs
depends on the data, so that is counted in a run on the CPU, which may be of a smaller problem.
"""

import collections
import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax import lax

_VIEWS = {"reshape", "transpose", "broadcast_in_dim"}
_FREE = {"argument", "constant", "iota"}
_PICKS = {"slice", "dynamic_slice", "gather"}  # they read only what they return
_PUTS = {"dynamic_update_slice": 1, "scatter": 2}  # they write only this operand, in place
_REDUCTIONS = {"reduce", "reduce_window"}
_LIBRARY = {"dot_general", "cholesky", "triangular_solve", "custom_call", "sort", "top_k"}
_CONTROL = {"while", "case", "if"}
_STORED = {*_FREE, *_PUTS, *_REDUCTIONS, *_LIBRARY, *_CONTROL}


class Kernel(NamedTuple):
    kind: str  # "fused", "product", "fast product", "factor", "solve", or "wait" for the host
    operations: float = 0  # of floating point, in products and factorizations
    bytes: float = 0
    depth: int = 1  # the order of a factored matrix, whose columns go one after another


Counts = collections.Counter[Kernel]


def count(
    function: Callable[..., Any], sample: tuple[Any, ...], shapes: tuple[Any, ...]
) -> tuple[Counts, Any]:
    """How often each kernel runs for arguments of these ``shapes``, and the ``sample``'s result."""
    events = collections.Counter[tuple[str, str]]()
    with _labelled(lambda *event: jax.debug.callback(lambda: events.update([event]))) as ran:
        result = jax.block_until_ready(jax.jit(function)(*sample))
        jax.effects_barrier()
    with _labelled(lambda *event: None) as lowered:
        module = jax.jit(function).trace(*shapes).lower(lowering_platforms=("cuda",)).compiler_ir()
    if ran != lowered:
        raise ValueError("the sample is too small to have the same loops as the whole problem")
    rates = {site: events[site, "body"] / max(events[site, "entry"], 1) for site in ran}
    return _Reader(module, rates).counts(), result


@contextlib.contextmanager
def _labelled(note: Callable[[str, str], Any]) -> Iterator[list[str]]:
    """Name each loop and branch that is traced, and trace ``note`` at its entry and in its body."""
    sites: list[str] = []

    def labelling(original: Callable[..., Any], place: int) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            if all(isinstance(bound, int) for bound in arguments[:2]):  # its length is known
                return original(*arguments)
            sites.append(site := f"site{len(sites)}")

            def body(*state: Any) -> Any:
                note(site, "body")
                return arguments[place](*state)

            note(site, "entry")
            with jax.named_scope(site):
                return original(*arguments[:place], body, *arguments[place + 1 :])

        return call

    bodies = {"while_loop": 1, "fori_loop": 2, "cond": 1}
    patches = {name: labelling(getattr(lax, name), place) for name, place in bodies.items()}
    jax.clear_caches()
    try:
        with mock.patch.multiple(lax, **patches):
            yield sites
    finally:
        jax.clear_caches()


@dataclasses.dataclass(eq=False)
class _Value:
    name: str  # of the operation that makes it
    shape: list[int]
    bytes: int
    operation: Any = None
    inputs: tuple["_Value", ...] = ()


class _Reader:
    """Elementwise operations join the kernel that uses them, much as XLA fuses them."""

    def __init__(self, module: Any, rates: dict[str, float]) -> None:
        self._rates = rates
        self._functions = {each.name.value: each.regions[0] for each in module.body.operations}

    def counts(self) -> Counts:
        return self._of_region(self._functions["main"])

    def _results(self, region: Any, known: dict[Any, _Value]) -> list[_Value]:
        """The values that a region returns, with calls inlined."""
        *operations, last = (each.operation for each in region.blocks[0].operations)

        def read(operation: Any) -> tuple[_Value, ...]:
            return tuple(known.get(v) or known.setdefault(v, _value(v)) for v in operation.operands)

        for operation in operations:
            inputs = read(operation)
            if operation.name == "func.call":
                callee = self._functions[operation.attributes["callee"].value]
                given = dict(zip(callee.blocks[0].arguments, inputs, strict=True))
                results = self._results(callee, given)
            else:
                results = [_value(each, operation, inputs) for each in operation.results]
            known.update(zip(operation.results, results, strict=True))
        return list(read(last))

    def _of_region(self, region: Any) -> Counts:
        counts, seen = Counts(), set[Any]()

        def sources(values: Any) -> float:
            """The bytes that a fused kernel reads for ``values``."""
            total, stack, visited = 0, list(values), set[_Value]()
            while stack:
                if (value := stack.pop()) in visited:
                    continue
                visited.add(value)
                if value.name in _STORED or value.name in _PICKS:
                    total += value.bytes * (value.name not in ("constant", "iota"))
                    store(value.inputs[:1] if value.name in _PICKS else [value])
                else:
                    stack += value.inputs
            return total

        def store(values: Any) -> None:
            """Bring ``values`` into memory. Elementwise ones of one shape share a kernel."""
            fused = collections.defaultdict(list)
            for value in map(_viewed, values):
                # The results of an operation share their inputs, and are made together.
                key = id(value.inputs) if value.name in _STORED else value
                if key not in seen and value.name not in _FREE:
                    seen.add(key)
                    run(value) if value.name in _STORED else fused[*value.shape].append(value)
            for group in fused.values():
                counts[Kernel("fused", 0, sources(group) + sum(v.bytes for v in group))] += 1

        def run(value: _Value) -> None:
            if value.name in _REDUCTIONS:
                counts[Kernel("fused", 0, sources(value.inputs) + value.bytes)] += 1
            elif value.name in _PUTS:
                store(value.inputs[:1])
                update = value.inputs[_PUTS[value.name]]
                counts[Kernel("fused", 0, sources([update]) + update.bytes)] += 1
            else:
                store(value.inputs)
                counts.update(self._of_control(value) if value.name in _CONTROL else [_call(value)])

        store(self._results(region, {}))
        return counts

    def _of_control(self, value: _Value) -> Counts:
        """The host waits for each condition, but for those of a loop of known length."""
        regions, counts = list(value.operation.regions), Counts()
        site = re.search(r'(site\d+)\)*/(while|cond)"', str(value.operation.location))
        if value.name != "while":  # only the branch for True is labelled
            share = self._rates[site[1]] if site else 1 / 2
            times, waits = [1 - share, share][:: 1 if value.name == "case" else -1], 1.0
        elif site:
            times, waits = [(trips := self._rates[site[1]]) + 1, trips], trips + 1
        else:
            (test,) = self._results(regions[0], {})
            length = re.search(r"dense<(\d+)>", str(test.inputs[1].operation))
            assert length, "a loop that is not labelled must be a scan"
            times, waits = [0, int(length[1])], 0
        for region, repeats in zip(regions, times, strict=True):
            counts.update({k: n * repeats for k, n in self._of_region(region).items() if repeats})
        counts[Kernel("wait")] += waits
        return counts


def _value(result: Any, operation: Any = None, inputs: tuple[_Value, ...] = ()) -> _Value:
    shape, bits = list(result.type.shape), re.search(r"\d+", str(result.type.element_type))
    name = "argument" if operation is None else operation.name.partition(".")[2]
    return _Value(name, shape, math.prod(shape) * -(-int(bits[0]) // 8), operation, inputs)


def _viewed(value: _Value) -> _Value:
    """What ``value`` only reshapes or transposes."""
    is_view = value.name in _VIEWS and value.inputs[0].bytes == value.bytes
    return _viewed(value.inputs[0]) if is_view else value


def _call(value: _Value) -> Kernel:
    """A product, a factorization, a solve or a sort."""
    moved = value.bytes + sum(each.bytes for each in value.inputs)
    attributes, size = value.operation.attributes, math.prod(value.shape)
    if value.name == "dot_general":
        axes = re.search(
            r"lhs_contracting_dimensions = \[(.*?)\]", str(attributes["dot_dimension_numbers"])
        )
        inner = math.prod(value.inputs[0].shape[int(k)] for k in axes[1].split(",")) if axes else 1
        is_exact = "HIGHEST" in str(attributes["precision_config"])
        return Kernel("product" if is_exact else "fast product", 2 * size * inner, moved)
    target = str(attributes["call_target_name"]) if value.name == "custom_call" else value.name
    if re.search("cholesky|potrf|getrf", target):
        matrix = value.inputs[0].shape
        return Kernel("factor", math.prod(matrix) * matrix[-1] / 3, moved, matrix[-1])
    if re.search("triangular_solve|trsm", target):
        order = value.inputs[0].shape[-1]
        return Kernel("solve", size * order, moved, order)
    return Kernel("fused", 0, moved)
