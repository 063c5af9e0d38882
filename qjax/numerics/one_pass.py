"""Decides when the kernel in `hopper.py` stands in for XLA, which reads an array twice.

Only lowering knows whether a program is partitioned or exported, so the choice is a primitive. It
takes the array and XLA's result, and becomes either that result or a call of the kernel. In the
second case XLA drops its own version as dead code.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from qjax.numerics.exact import straight_through
from qjax.numerics.spec import Spec

# Below this, launching takes most of the time, and the kernel is not worth its compilation.
_SMALLEST = 2**23
_LARGEST = 2**31 - 1  # The kernel's indices are int32.


def prefer_kernel(x: jax.Array, plain: jax.Array, spec: Spec) -> jax.Array:
    """`plain`, which is `x` fake-quantized in its own range, by the faster of two routes."""
    known = all(isinstance(size, int) for size in x.shape)
    if not (known and x.size >= _SMALLEST and on_hopper()):
        return plain
    length = _run_length(spec, x.shape)
    if length is None or x.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        return plain
    value = _choice.bind(*lax.stop_gradient((x, plain)), spec=spec, length=length)
    return straight_through(value, plain)


def on_hopper() -> bool:
    capabilities = (getattr(device, "compute_capability", "") for device in jax.local_devices())
    return all(capability == "9.0" for capability in capabilities)


def _run_length(spec: Spec, shape: tuple[int, ...]) -> int | None:
    """The size of the groups, if they are equal runs of neighbours in memory."""
    blocks = [block or size for block, size in zip(spec.block_shape(shape), shape, strict=True)]
    first = next((axis for axis, block in enumerate(blocks) if block > 1), None)
    if first is None or shape[first] % blocks[first]:
        return None
    return math.prod(blocks) if tuple(blocks[first + 1 :]) == shape[first + 1 :] else None


def _batch(args: tuple, axes: tuple, *, spec: Spec, length: int) -> tuple[jax.Array, int]:
    if spec.has_tensor_scale:  # The kernel would share one tensor scale across the batch.
        return args[1], axes[1]
    x, plain = (jnp.moveaxis(arg, axis, 0) for arg, axis in zip(args, axes, strict=True))
    return _choice.bind(x, plain, spec=spec, length=length), 0


def _lower_for_cuda(
    ctx: mlir.LoweringRuleContext, x: Any, plain: Any, *, spec: Spec, length: int
) -> Any:
    array: Any = ctx.avals_in[0]
    if not (runs_here_whole(ctx.module_context) and array.size <= _LARGEST):
        return [plain]
    from qjax.numerics import hopper  # Pallas is slow to import.

    if array.sharding.mesh.explicit_axes or not hopper.takes(array, length):
        return [plain]
    kernel = functools.partial(hopper.fake_quant, spec=spec, length=length)
    return mlir.lower_fun(lambda x, _: kernel(x), multiple_results=False)(ctx, x, plain)


def runs_here_whole(module: mlir.ModuleContext) -> bool:
    """XLA cannot partition a kernel, and an exported program may meet another kind of GPU."""
    devices = module.axis_context
    if module.lowering_parameters.for_export:
        return False
    if isinstance(devices, mlir.SPMDAxisContext):
        return devices.manual_axes == set(devices.mesh.axis_names)
    return isinstance(devices, mlir.ShardingContext) and devices.num_devices == 1


_choice = Primitive("qjax_one_pass")
_choice.def_impl(lambda x, plain, **_: plain)
_choice.def_abstract_eval(lambda x, plain, **_: plain)
batching.primitive_batchers[_choice] = _batch
mlir.register_lowering(_choice, lambda ctx, x, plain, **_: [plain])
mlir.register_lowering(_choice, _lower_for_cuda, platform="cuda")
