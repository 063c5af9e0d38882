"""A whole model as a C source file and its header."""

import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from qjax.errors import UnsupportedOpError
from qjax.files.c import arena, text
from qjax.files.c.header import write_header
from qjax.files.c.moves import paste
from qjax.files.c.operators import write_op
from qjax.files.c.program import Program, Step
from qjax.integer import ops
from qjax.integer.graph import Port, Shape, tensor_shapes
from qjax.integer.grid import HIGHEST, LOWEST, Grid
from qjax.integer.model import IntegerModel

MAX_BYTES = 2**31 - 1  # Kernels index with int32_t.
_SELF_TEST_SPREAD = 32  # In codes. Much more would saturate the layers, and hide their faults.
# The header is not included: not every file name can stand in an #include.
_OPENING = """\
{title}
#include <stdint.h>

void {prefix}_run(int8_t *arena);
int32_t {prefix}_self_test(int8_t *arena);

/* Large constants are strings that fill their rows, as C allows. */
#if defined(__clang__)
#pragma clang diagnostic ignored "-Wunknown-warning-option"
#endif
#if defined(__clang__) || (defined(__GNUC__) && __GNUC__ >= 15)
#pragma GCC diagnostic ignored "-Wunterminated-string-initialization"
#endif

"""


def encode(model: IntegerModel, name: str) -> dict[str, bytes]:
    shapes = tensor_shapes(model.graph, model.numbers)
    plan = arena.plan(model.graph, shapes)
    if plan.size > MAX_BYTES:
        raise ValueError(
            f"The arena would take {plan.size} bytes; the limit is {MAX_BYTES}. "
            "Export with a smaller batch_size."
        )
    program, prefix = Program(), text.identifier(name)
    _write_nodes(program, model, shapes, plan)
    self_test = _self_test(program, model, plan, prefix)
    title = text.comment(f"{name}: an integer model in C99, written by qjax.")
    opening = _OPENING.format(title=title, prefix=prefix) + program.kernels().rstrip() + "\n"
    functions = [
        _function(f"void {prefix}_run", ["(void)arena;", *program.statements]),
        _function(f"int32_t {prefix}_self_test", self_test),
    ]
    return {
        ".c": b"".join([opening.encode(), *program.constants, *functions]),
        ".h": write_header(model, plan, title, prefix).encode(),
    }


def _write_nodes(
    program: Program, model: IntegerModel, shapes: Mapping[str, Shape], plan: arena.Plan
) -> None:
    numbers = jax.device_get(model.numbers)
    pointers = {n: program.pointer(at, numbers.grids[n].bits) for n, at in plan.offsets.items()}
    for node in model.graph.nodes:
        op, site, names = node.op, numbers.site(node), (*node.inputs, node.name)
        if isinstance(op, ops.Reshape):
            pointers[node.name] = pointers[node.inputs[0]]
            continue
        if any(np.size(array) > MAX_BYTES for array in site.constants.values()):
            raise UnsupportedOpError(f"{node.name!r} has more than {MAX_BYTES} weights.")
        program.begin(f"{node.name}: {type(op).__name__} to {list(shapes[node.name])}")
        if type(op) is ops.Constant:
            stored = program.array(f"{site.output.dtype}_t", "codes", site.constants["codes"])
            if pointers.setdefault(node.name, stored) != stored:  # It is an output.
                ends, shape = (stored, pointers[node.name]), shapes[node.name]
                paste(program, Step(node.name, site, ends, (shape, shape)), 0, [0] * len(shape))
        elif math.prod(shapes[node.name]):
            step = Step(node.name, site, [pointers[n] for n in names], [shapes[n] for n in names])
            write_op(op, program, step)


def _self_test(program: Program, model: IntegerModel, plan: arena.Plan, prefix: str) -> list[str]:
    random, graph = np.random.RandomState(0), model.graph  # Its numbers never change.
    inputs = [_sample(random, *each) for each in zip(graph.inputs, model.input_grids, strict=True)]
    outputs = jax.tree.leaves(jax.device_get(model.run(*model.input_tree.unflatten(inputs))))
    program.constants.append(b"\n/* The self-test's inputs, and the outputs that JAX gave. */\n")

    def loops(ports: Sequence[Port], arrays: list[np.ndarray], role: str, body: str) -> list[str]:
        return [
            f"for (int32_t i = 0; i < {codes.size}; i++) "
            + body.format(
                program.pointer(plan.offsets[port.name], 8 * codes.itemsize),
                program.array(f"{codes.dtype}_t", role, codes),
            )
            for port, codes in zip(ports, arrays, strict=True)
        ]

    return [
        "int32_t differing = 0;",
        *loops(graph.inputs, inputs, "given", "({})[i] = {}[i];"),
        f"{prefix}_run(arena);",
        *loops(graph.outputs, outputs, "expected", "differing += ({})[i] != {}[i];"),
        "return differing;",
    ]


def _sample(random: np.random.RandomState, port: Port, grid: Grid) -> np.ndarray:
    if port.rows:
        return np.array(random.randint(port.rows, size=port.shape), np.int32)
    codes = np.clip(
        random.normal(int(grid.zero_point), _SELF_TEST_SPREAD, port.shape), LOWEST, HIGHEST
    )
    return np.array(codes * 256 if grid.bits == 16 else codes, grid.dtype)


def _function(head: str, statements: list[str]) -> bytes:
    body = "".join(f"  {statement}\n" for statement in statements)
    return f"\n{head}(int8_t *arena) {{\n{body}}}\n".encode()
