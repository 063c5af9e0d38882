"""`convert`: from a wrapped model to its integers."""

from collections.abc import Sequence

import jax
from flax import nnx

from qjax.integer import conversion
from qjax.integer.graph import Shape
from qjax.integer.lifting import Lifted
from qjax.integer.model import IntegerModel
from qjax.nnx.capture import capture
from qjax.nnx.quantizer import check_known
from qjax.nnx.wrapped import quantizer_of


def convert(model: nnx.Module) -> IntegerModel:
    """The integer model that gives the same bits as the wrapped `model` does in eval mode."""
    own = quantizer_of(model)
    setup, ranges = own.setup, own.read()
    check_known(ranges)
    captured, state = capture(setup, model)

    def lift(shapes: Sequence[Shape]) -> Lifted:
        inputs = map(jax.ShapeDtypeStruct, shapes, (x.dtype for x in setup.example))
        return captured.lift(state, list(inputs), ranges)

    example = lift([x.shape for x in setup.example])
    graph, numbers = conversion.convert(example, lift, state, ranges)
    output_tree = jax.tree.structure(example.program.result)
    return IntegerModel(numbers, graph, setup.signature.input_tree, output_tree)
