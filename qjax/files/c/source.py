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
from qjax.files.refusing import INT8_OPS, check_int8
from qjax.integer import ops
from qjax.integer.graph import Port, Shape, tensor_shapes
from qjax.integer.grid import HIGHEST, LOWEST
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
    check_int8(model.graph, INT8_OPS, ".c")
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
    title = text.comment(f"{name}: an int8 model in C99, written by qjax.")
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
    pointers = {name: f"arena + {offset}" for name, offset in plan.offsets.items()}
    for node in model.graph.nodes:
        op, site, names = node.op, numbers.site(node), (*node.inputs, node.name)
        if isinstance(op, ops.Reshape):
            pointers[node.name] = pointers[node.inputs[0]]
            continue
        if any(np.size(array) > MAX_BYTES for array in site.constants.values()):
            raise UnsupportedOpError(f"{node.name!r} has more than {MAX_BYTES} weights.")
        program.begin(f"{node.name}: {type(op).__name__} to {list(shapes[node.name])}")
        if isinstance(op, ops.Constant):
            stored = program.array("int8_t", "codes", site.constants["codes"])
            if pointers.setdefault(node.name, stored) != stored:  # It is an output.
                flat = (site.constants["codes"].size,)
                paste(
                    program,
                    Step(node.name, site, (stored, pointers[node.name]), (flat, flat)),
                    0,
                    [0],
                )
        elif math.prod(shapes[node.name]):
            step = Step(node.name, site, [pointers[n] for n in names], [shapes[n] for n in names])
            write_op(op, program, step)


def _self_test(program: Program, model: IntegerModel, plan: arena.Plan, prefix: str) -> list[str]:
    random, graph = np.random.RandomState(0), model.graph  # Its numbers never change.
    inputs = []
    for port, grid in zip(graph.inputs, model.input_grids, strict=True):
        codes = random.normal(int(grid.zero_point), _SELF_TEST_SPREAD, port.shape)
        inputs.append(np.array(np.clip(codes, LOWEST, HIGHEST), np.int8))
    outputs = jax.tree.leaves(jax.device_get(model.run(*model.input_tree.unflatten(inputs))))
    program.constants.append(b"\n/* The self-test's inputs, and the outputs that JAX gave. */\n")

    def loops(ports: Sequence[Port], arrays: list[np.ndarray], role: str, body: str) -> list[str]:
        return [
            f"for (int32_t i = 0; i < {codes.size}; i++) "
            + body.format(plan.offsets[port.name], program.array("int8_t", role, codes))
            for port, codes in zip(ports, arrays, strict=True)
        ]

    return [
        "int32_t differing = 0;",
        *loops(graph.inputs, inputs, "given", "arena[{} + i] = {}[i];"),
        f"{prefix}_run(arena);",
        *loops(graph.outputs, outputs, "expected", "differing += arena[{} + i] != {}[i];"),
        "return differing;",
    ]


def _function(head: str, statements: list[str]) -> bytes:
    body = "".join(f"  {statement}\n" for statement in statements)
    return f"\n{head}(int8_t *arena) {{\n{body}}}\n".encode()
