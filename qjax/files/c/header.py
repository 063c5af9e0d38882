"""The header: all that a caller needs to know of a model."""

import math

import numpy as np

from qjax.files.c import text
from qjax.files.c.arena import Plan
from qjax.integer.model import IntegerModel

_HEADER = """\
{title}
#ifndef {macro}_QJAX_H
#define {macro}_QJAX_H

#include <stdint.h>

/* All the memory that a run needs besides its stack. {alignment} */
#define {macro}_ARENA_BYTES {size}

/* Inputs and outputs lie in the arena, as codes of their TYPE in row-major order.
 * The code q stands for (q - ZERO_POINT) * SCALE. Indices must lie below their ROWS. */
{ports}
#ifdef __cplusplus
extern "C" {{
#endif

/* Write the inputs, call this, and read the outputs. It may overwrite the inputs, and keeps no
 * state: threads with arenas of their own can run at once. */
void {prefix}_run(int8_t *arena);

/* Runs a stored input, and counts the outputs that differ from JAX's. 0 is a pass. */
int32_t {prefix}_self_test(int8_t *arena);

#ifdef __cplusplus
}}
#endif

#endif
"""
_WIDE = """With GCC or Clang any alignment will do.
 * With another compiler, align it to 4 bytes and turn off type-based alias analysis."""
_PORT = """
{title}
#define {macro}_OFFSET {offset}
#define {macro}_BYTES {size}
#define {macro}_SHAPE {shape}
#define {macro}_TYPE {dtype}_t
#define {macro}_SCALE {scale}f
#define {macro}_ZERO_POINT ({zero_point})
{rows}\
"""


def write_header(model: IntegerModel, plan: Plan, title: str, prefix: str) -> str:
    sides = {
        "INPUT": (model.input_names, model.graph.inputs, model.input_grids),
        "OUTPUT": (model.output_names, model.graph.outputs, model.output_grids),
    }
    ports = [
        _PORT.format(
            title=text.comment(name),
            macro=f"{prefix.upper()}_{label}",
            offset=plan.offsets[port.name],
            size=math.prod(port.shape) * np.dtype(grid.dtype).itemsize,
            dtype=grid.dtype,
            shape=text.initializer(port.shape),
            scale=np.format_float_scientific(np.float32(grid.scale), trim="0"),
            zero_point=int(grid.zero_point),
            rows=f"#define {prefix.upper()}_{label}_ROWS {port.rows}\n" if port.rows else "",
        )
        for side, (names, *rest) in sides.items()
        for label, name, port, grid in zip(_labels(side, names), names, *rest, strict=True)
    ]
    return _HEADER.format(
        title=title,
        prefix=prefix,
        macro=prefix.upper(),
        size=plan.size,
        alignment=_WIDE if max(model.graph.bits.values()) > 8 else "Any alignment will do.",
        ports="".join(ports),
    )


def _labels(side: str, names: list[str]) -> list[str]:
    """Names that C cannot tell apart give way to positions."""
    labels = [text.identifier(name).upper() for name in names]
    return labels if len({*labels}) == len(labels) else [f"{side}_{i}" for i in range(len(names))]
