"""A quantized .tflite file as a graph that computes what LiteRT's reference kernels do."""

import collections
import dataclasses
import pathlib
from collections.abc import Callable

import jax

from qjax.errors import FileFormatError, UnsupportedOpError
from qjax.files.tflite.importing import arithmetic, layers, moves, shapes, tables, wide
from qjax.files.tflite.importing.batching import for_any_batch
from qjax.files.tflite.importing.context import Context
from qjax.files.tflite.parsing import File, Operator, Tensor, reporting_damage
from qjax.integer import ops
from qjax.integer.graph import Graph, Port, Quantization
from qjax.integer.model import IntegerModel
from qjax.integer.scales import grid_groups

READERS: dict[str, Callable[[Context, Operator], None]] = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), layers.conv),
    "TRANSPOSE_CONV": layers.transpose_conv,
    "FULLY_CONNECTED": layers.fully_connected,
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), layers.pool),
    **dict.fromkeys(("ADD", "SUB", "MUL", "BATCH_MATMUL"), arithmetic.binary),
    **dict.fromkeys(("MEAN", "REDUCE_MAX"), arithmetic.reduce),
    "SOFTMAX": arithmetic.softmax,
    **dict.fromkeys(("LOGISTIC", "TANH", "GELU", "EXP", "RSQRT", "HARD_SWISH"), tables.function),
    **dict.fromkeys(
        ("QUANTIZE", "RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "LEAKY_RELU"), tables.rescale
    ),
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), tables.bound),
    "GATHER": tables.gather,
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS"), moves.reshape),
    "TRANSPOSE": moves.transpose,
    **dict.fromkeys(("PAD", "PADV2"), moves.pad),
    "SLICE": moves.slice_by_size,
    "STRIDED_SLICE": moves.strided_slice,
    **dict.fromkeys(("SPLIT", "SPLIT_V", "UNPACK"), moves.split),
    **dict.fromkeys(("CONCATENATION", "PACK"), moves.concatenate),
    "RESIZE_NEAREST_NEIGHBOR": moves.resize_nearest,
    "TILE": moves.tile,
    "SPACE_TO_BATCH_ND": moves.space_to_batch,
    "BATCH_TO_SPACE_ND": moves.batch_to_space,
}
# These operands only state the output's shape. Converters compute them from the batch size.
_SHAPE_OPERANDS = {
    "RESHAPE": 1,
    "TRANSPOSE_CONV": 0,
    "RESIZE_NEAREST_NEIGHBOR": 1,
    "SLICE": 2,
    "TILE": 1,
}


def decode(path: pathlib.Path) -> IntegerModel:
    with reporting_damage():
        file = File(path)
        inputs, operators, outputs = file.main_graph()
        producers = {y: operator for operator in operators for y in operator.outputs}
        if len({*producers, *inputs}) < sum(len(o.outputs) for o in operators) + len(inputs):
            raise FileFormatError("it is damaged: one of its tensors is written twice.")
        if not inputs or not outputs:
            raise FileFormatError("it has no inputs or no outputs.")
        context = Context(file, producers)

        # A float input or output is only a QUANTIZE or DEQUANTIZE away from its codes.
        quantizers = {o.inputs[0]: o.outputs[0] for o in operators if o.code == "QUANTIZE"}
        first = [quantizers.get(x, x) if x.type == "FLOAT32" else x for x in inputs]
        last = [_before_dequantize(producers, y) for y in outputs]
        try:
            for x, codes in zip(inputs, first, strict=True):
                context.finish(codes, context.declare(x, context.grid(codes)))
            for operator in _needed(operators, producers, first, last):
                _read(context, operator)
            pairs = zip(first, inputs, strict=True)
            taken = tuple(_port(context, codes, x is not codes) for codes, x in pairs)
            returned = tuple(_port(context, y) for y in last)
        except UnsupportedOpError as error:
            raise UnsupportedOpError(
                f"Cannot run {path}: {error}. qjax.read_constants can still read its constants."
            ) from None
    trees = ((0,) * len(inputs), (0,) * len(outputs) if len(outputs) > 1 else 0)
    graph = _with_rows(Graph(taken, tuple(context.nodes), returned), context)
    graph = for_any_batch(graph, context.shapes)
    numbers = Quantization(context.grids, context.constants)
    return IntegerModel(jax.device_put(numbers), graph, *map(jax.tree.structure, trees))


def _read(context: Context, operator: Operator) -> None:
    where = f"{operator.code} ({operator.outputs[0].name!r})"
    reader, types = READERS.get(operator.code), {y.type for y in operator.outputs}
    types |= {x.type for x in operator.inputs if x and x.type == "INT16"}
    # Moves are the same for all types. Other operators on int16 have readers of their own.
    is_move = reader and reader.__module__ == moves.__name__
    if types & {"INT16", "INT32"} and not is_move and operator.code != "MAX_POOL_2D":
        reader = None if "INT32" in types else wide.READERS.get(operator.code)
        where += f" on {max(types & {'INT16', 'INT32'})}"
    if reader is None:
        raise UnsupportedOpError(f"{where} is not among the operators that qjax runs")
    try:
        shapes.prepare(operator, context.resized)
        reader(context, operator)
    except UnsupportedOpError as error:
        raise UnsupportedOpError(f"in {where}, {error}") from None


def _needed(
    operators: list[Operator],
    producers: dict[Tensor, Operator],
    inputs: list[Tensor],
    outputs: list[Tensor],
) -> list[Operator]:
    wanted: set[Tensor | None] = set(outputs)
    given, needed = set(inputs), []
    for operator in reversed(operators):
        if wanted.intersection(operator.outputs) - given:
            needed.append(operator)
            skipped = _SHAPE_OPERANDS.get(operator.code)
            if operator.code == "GATHER":
                wanted.add(tables.gathered_codes(producers, operator) or operator.inputs[1])
            elif operator.code == "CAST":
                wanted.add(wide.spelling(producers, operator)[0])
            else:
                wanted.update(x for i, x in enumerate(operator.inputs) if i != skipped)
    return needed[::-1]


def _before_dequantize(producers: dict[Tensor, Operator], y: Tensor) -> Tensor:
    operator = producers.get(y)
    return (operator and operator.code == "DEQUANTIZE" and operator.inputs[0]) or y


def _port(context: Context, tensor: Tensor, rounded_by_litert: bool = False) -> Port:
    name, unsigned = context.read(tensor), tensor.type == "UINT8"
    port = Port(name, tensor.shape, "float32", unsigned, bits=context.grids[name].bits)
    return dataclasses.replace(port, ties="away") if rounded_by_litert else port


def _with_rows(graph: Graph, context: Context) -> Graph:
    """Gives each input of indices the length of the shortest table that it leads to."""
    groups, rows = grid_groups(graph), collections.defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, ops.Lookup):
            rows[groups.of(node.inputs[0])].append(len(context.constants[node.name]["codes"]))
    inputs = tuple(
        dataclasses.replace(port, rows=min(rows[groups.of(port.name)], default=None))
        for port in graph.inputs
    )
    return dataclasses.replace(graph, inputs=inputs)
