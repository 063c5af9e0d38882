"""What each NPU needs of an op, in words and as a check."""

import dataclasses
import math
from collections.abc import Callable

from qjax.files.ethos_u import limits
from qjax.files.ethos_u.limits import MAX_AXIS, MAX_STRIDE, MAX_WEIGHT_SUM, Placed
from qjax.files.ethos_u.ramps import MAX_RAMPS
from qjax.integer import ops

U55, U85 = TARGETS = ("ethos-u55", "ethos-u85")
TFLITE, TOSA = SUFFIXES = (".tflite", ".tosa")
_USE_TOSA = "Export a .tosa file instead"


@dataclasses.dataclass(frozen=True)
class Constraint:
    kinds: tuple[type[ops.Op], ...]
    needs: str
    remedy: str
    holds: Callable[[Placed], bool] | None  # None if the NPU lacks the op.
    targets: tuple[str, ...] = TARGETS
    suffixes: tuple[str, ...] = SUFFIXES
    but: tuple[type[ops.Op], ...] = ()

    def applies(self, op: type[ops.Op], target: str, suffix: str) -> bool:
        is_meant = issubclass(op, self.kinds) and not issubclass(op, self.but)
        return is_meant and target in self.targets and suffix in self.suffixes


_WINDOWED = (ops.Conv, ops.MaxPool, ops.AveragePool)
_LONG_STRIDES = f"strides of up to {MAX_STRIDE}, if it is padded, dilated"
_SHORTER_STRIDES = f"Split it into layers with shorter strides, or choose {U85}"

CONSTRAINTS = (
    Constraint(
        (ops.Weighted,),
        f"up to {MAX_AXIS:,} input channels",
        "Pool first, or split it into narrower layers",
        lambda p: p.inputs[0][-1] <= MAX_AXIS,
    ),
    Constraint(
        (ops.Conv, ops.Dense),
        f"weight codes whose sizes add up to at most {MAX_WEIGHT_SUM:,} for each output",
        "Split it into narrower layers",
        limits.weights_fit,
    ),
    Constraint(
        _WINDOWED,
        f"{_LONG_STRIDES} or grouped",
        _SHORTER_STRIDES,
        limits.has_plain_strides,
        (U55,),
        (TFLITE,),
    ),
    Constraint(
        _WINDOWED,
        f"{_LONG_STRIDES} or depthwise",
        _SHORTER_STRIDES,
        limits.has_plain_strides_in_tosa,
        (U55,),
        (TOSA,),
    ),
    Constraint(
        (ops.MaxPool, ops.AveragePool),
        f"a window of up to 256 rows and {MAX_AXIS:,} values",
        _USE_TOSA,
        lambda p: p.window.size[0] <= 256 and p.window.taps <= MAX_AXIS,
        suffixes=(TFLITE,),
    ),
    *(
        Constraint(
            (ops.AveragePool,),
            "a window of up to 8 by 8, if it is padded",
            f"Export a .tosa file for {U85}, or pool without padding",
            limits.padded_average_fits,
            *where,
        )
        for where in (((U55,), SUFFIXES), ((U85,), (TFLITE,)))
    ),
    Constraint(
        (ops.Mean,),
        "a batch of 1, up to 4 axes, up to 4,096 values along each reduced one, and a height or "
        "width of 1 if it is over channels",
        _USE_TOSA,
        limits.mean_fits,
        suffixes=(TFLITE,),
    ),
    Constraint(
        (ops.Mean,),
        f"up to {MAX_AXIS:,} values along each reduced axis",
        f"Take it in two stages, or choose {U85}",
        lambda p: max(limits.reduced(p), default=1) <= MAX_AXIS,
        (U55,),
        (TOSA,),
    ),
    Constraint(
        (ops.Softmax,),
        f"up to {MAX_AXIS:,} rows in height times width",
        _USE_TOSA,
        lambda p: math.prod(p.output[-3:-1]) <= MAX_AXIS,
        suffixes=(TFLITE,),
    ),
    Constraint(
        (ops.Slice,),
        "steps of 1, or forward steps along the two axes before the last",
        _USE_TOSA,
        limits.steps_fit,
        suffixes=(TFLITE,),
    ),
    Constraint(
        (ops.Transpose,),
        f"a product of up to {MAX_AXIS:,} of all but its two shortest axes; or, for a batch of 1 "
        "that stays first, that many values along each of three axes",
        f"Export with batch_size=1, keep channels last, or choose {U85}",
        limits.transpose_fits,
        (U55,),
    ),
    Constraint(
        (ops.Table,),  # Those that are left after rewriting.
        f"entries that are LOGISTIC's, TANH's, or up to {MAX_RAMPS} straight runs",
        _USE_TOSA,
        lambda p: limits.is_built_in(p.site),
        (U55,),
        (TFLITE,),
        but=(ops.Table16,),
    ),
    Constraint(
        (ops.Table16,),
        "GATHER and DIV in a .tflite file, and the U55 has neither",
        _USE_TOSA,
        None,
        (U55,),
        (TFLITE,),
    ),
    Constraint(
        (ops.MatMul16,),
        "a product of two int16 matrices, which the U55 lacks",
        f"Give it int8 activations in the recipe, or choose {U85}",
        None,
        (U55,),
    ),
    Constraint(
        (ops.Lookup,),
        "GATHER, which the U55 lacks",
        f"Give the model the rows in place of their indices, or choose {U85}",
        None,
        (U55,),
    ),
    Constraint(
        (ops.Concat, ops.Pad, ops.Slice),
        "codes, not indices",
        f"Arrange the indices before the model, or choose {U85}",
        lambda p: p.site.output.bits <= 16,
        (U55,),
        (TFLITE,),
    ),
    Constraint(
        (ops.Op,),
        "tensors with at least one axis",
        _USE_TOSA,
        lambda p: all((*p.inputs, p.output)),
        suffixes=(TFLITE,),
    ),
)
