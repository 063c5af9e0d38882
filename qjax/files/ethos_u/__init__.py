"""Files for Arm's Ethos-U NPUs: .tflite or .tosa, of which Vela leaves no op to the CPU."""

import collections
import dataclasses
from collections.abc import Iterator

import jax

from qjax.errors import UnsupportedOpError
from qjax.files import format_module
from qjax.files.ethos_u.constraints import CONSTRAINTS, SUFFIXES, TARGETS, TOSA, U55
from qjax.files.ethos_u.limits import Placed
from qjax.files.ethos_u.rewriting import for_u55
from qjax.integer import ops
from qjax.integer.graph import tensor_shapes
from qjax.integer.model import IntegerModel
from qjax.numerics.checks import check_choice

__all__ = ["SUFFIXES", "TARGETS", "Fallback", "adapted", "encode", "fallbacks"]

_MAX_LISTED = 3  # Nodes with one cause. A transformer has dozens.
_TO_ACCEPT = "\nTo accept that, export qjax.files.ethos_u.adapted(model, {!r}) with no target."


@dataclasses.dataclass(frozen=True)
class Fallback:
    """A node that the NPU would not run: its op, what that needs, and what to do instead."""

    node: str
    op: str
    needs: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.node!r} ({self.op}) needs {self.needs}. {self.remedy}."


def fallbacks(model: IntegerModel, target: str, suffix: str = ".tflite") -> list[Fallback]:
    """The ops of such a file that `target` would not run, in the order of the graph."""
    return _check(adapted(model, target, suffix), target, suffix)


def encode(model: IntegerModel, suffix: str, target: str) -> dict[str, bytearray]:
    model = adapted(model, target, suffix)
    if found := _check(model, target, suffix):
        fate = "make Vela refuse a .tosa file" if suffix == TOSA else "fall to the CPU"
        causes = "\n  ".join([f"On {target}, these ops would {fate}:", *_by_cause(found)])
        raise UnsupportedOpError(causes + _TO_ACCEPT.format(target) * (suffix != TOSA))
    options = {"double_round": True} if suffix == TOSA else {}  # Both NPUs round that way.
    return format_module(suffix).encode(model, "model", **options)


def _by_cause(found: list[Fallback]) -> Iterator[str]:
    groups = collections.defaultdict(list)
    for fallback in found:
        groups[fallback.op, fallback.needs].append(fallback)
    for first, *others in groups.values():
        names = [repr(other.node) for other in others[:_MAX_LISTED]]
        names += [f"{len(others) - _MAX_LISTED} more"] * (len(others) > _MAX_LISTED)
        yield f"{first} The same for {', '.join(names)}." if others else str(first)


def adapted(model: IntegerModel, target: str, suffix: str = ".tflite") -> IntegerModel:
    """The same codes, with fixed shapes and as many ops as can be in a form that `target` runs."""
    if not isinstance(model, IntegerModel):
        raise TypeError(f"Pass the model that qjax.convert returned; got {type(model).__name__}.")
    check_choice("target", target, TARGETS)
    if suffix not in SUFFIXES:
        raise ValueError(
            f"Vela compiles {' and '.join(SUFFIXES)} files for {target}; got {suffix}."
        )
    # Vela compiles for fixed shapes, and refuses a free size on any axis but the first.
    model = dataclasses.replace(model, graph=dataclasses.replace(model.graph, any_batch=False))
    return for_u55(model, suffix) if target == U55 else model


def _check(model: IntegerModel, target: str, suffix: str) -> list[Fallback]:
    numbers = jax.device_get(model.numbers)
    shapes, found = tensor_shapes(model.graph, numbers), []
    for node in model.graph.nodes:
        inputs, kind = tuple(shapes[name] for name in node.inputs), type(node.op)
        placed = Placed(node.op, numbers.site(node), inputs, shapes[node.name])
        found += [
            Fallback(node.name, ops.NAMES[kind], constraint.needs, constraint.remedy)
            for constraint in CONSTRAINTS
            if constraint.applies(kind, target, suffix)
            and not (constraint.holds and constraint.holds(placed))
        ]
    return found
