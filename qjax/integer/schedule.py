"""Where each layer of the graph sits in the program of one call, in train or eval mode."""

import dataclasses

import jax

from qjax.errors import UnsupportedOpError
from qjax.integer.lifting import Lifted
from qjax.integer.lifting.builder import Layer
from qjax.tracing.alignment import Alignment, align
from qjax.tracing.program import Program, Value


@dataclasses.dataclass(eq=False)
class Step:
    """A layer, with the values of this call that are its inputs, product and output."""

    layer: Layer
    output: Value
    inputs: dict[Value, Value] = dataclasses.field(default_factory=dict)  # By the layer's own.
    product: Value | None = None
    is_live: bool = False  # Whether batch statistics or noise act inside it.


def schedule(lifted: Lifted, program: Program, parameters: frozenset[int]) -> list[Step]:
    alignment = align(lifted.program, program, parameters)
    layers = {layer.output: layer for layer in lifted.layers}
    steps = [
        _step(layers[twin], value, alignment)
        for value, twin in alignment.twins.items()
        if twin in layers and value not in alignment.added
    ]
    placed = {step.layer for step in steps}
    for layer in lifted.layers:
        if layer.nodes and layer not in placed:
            name = next((node.name for node in layer.nodes if node.op.has_range), layer.tensor)
            raise UnsupportedOpError(
                f"This call does not compute {name!r} as eval mode does, so it cannot be trained "
                "through quantization. Train mode may add batch statistics and noise on "
                "activations, but neither it nor an option may change the layers or their weights."
            )
    return steps


def check_outputs(lifted: Lifted, program: Program, steps: list[Step]) -> None:
    """Raises unless the call returns just what the graph does, with nothing computed in float."""
    inputs = zip(program.inputs, lifted.program.inputs, strict=True)
    twins = dict(inputs) | {step.output: step.layer.output for step in steps}
    returned, shipped = (jax.tree.leaves(each.result[0]) for each in (program, lifted.program))
    if [*map(twins.get, returned)] != shipped:
        raise UnsupportedOpError(
            "This call returns something that the example does not, which would be computed in "
            "float and would not ship. Wrap the model with this call's options."
        )


def _step(layer: Layer, output: Value, alignment: Alignment) -> Step:
    step, pending, seen = Step(layer, output), [output], {output}
    while pending:
        value = pending.pop()
        twin = alignment.twins[value]
        if twin in layer.inputs:
            step.is_live |= step.inputs.setdefault(twin, value) is not value
        elif value.producer is not None:
            step.is_live |= value in alignment.live
            if twin is layer.product and value not in alignment.added:
                step.product = value
            # Past added noise, only the operand that it stands for leads on to the inputs.
            operands = [
                operand
                for operand in value.producer.inputs
                if operand in alignment.twins
                and operand not in seen
                and (value not in alignment.added or alignment.twins[operand] is twin)
            ]
            seen.update(operands)
            pending += operands
    return step
