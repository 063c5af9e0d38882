"""StableHLO text, as `jax.export` lowers the model for CPU, CUDA and TPU.

Shapes are fixed: a symbolic batch would need a pass of JAX's own before XLA could compile the file.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context

from qjax.integer import ops
from qjax.integer.grid import Grid, code_type
from qjax.integer.model import IntegerModel

SUPPORT = dict.fromkeys(ops.NAMES, "")
# The first argument of `main` is an index into these.
PLATFORMS = ("cpu", "cuda", "tpu")


def encode(model: IntegerModel, name: str) -> dict[str, bytes]:
    on_host = jax.device_get(model)  # The file is not tied to the devices that hold the model.

    def run(*codes: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(on_host.run(*model.input_tree.unflatten(codes)))

    inputs = [jax.ShapeDtypeStruct(port.shape, code_type(port.bits)) for port in model.graph.inputs]
    exported = jax.export.export(jax.jit(run, keep_unused=True), platforms=PLATFORMS)(*inputs)
    with make_ir_context():
        module = exported.mlir_module(serialized=False)
        module.operation.attributes["sym_name"] = _string(name)
        platforms = ir.ArrayAttr.get([_string(platform) for platform in PLATFORMS])
        module.operation.attributes["qjax.platforms"] = platforms
        main = ir.SymbolTable(module.operation)["main"].attributes
        index = ir.ArrayAttr(main["arg_attrs"])[0]
        main["arg_attrs"] = ir.ArrayAttr.get([index, *_ports(model.input_names, model.input_grids)])
        main["res_attrs"] = ir.ArrayAttr.get(_ports(model.output_names, model.output_grids))
        # Locations would hold the paths of the machine that wrote the file.
        return {".mlir": module.operation.get_asm(binary=True, enable_debug_info=False)}


def _ports(names: Sequence[str], grids: Sequence[Grid]) -> list[Any]:
    return [
        ir.DictAttr.get(
            {
                "qjax.name": _string(name),
                "qjax.scale": ir.FloatAttr.get_f32(float(grid.scale)),
                "qjax.zero_point": ir.Attribute.parse(f"{int(grid.zero_point)} : i32"),
            }
        )
        for name, grid in zip(names, grids, strict=True)
    ]


def _string(text: str) -> Any:
    return ir.StringAttr.get(text.encode(errors="replace"))
