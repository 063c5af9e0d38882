"""Forward and backward in FP8 and int8, through `wrap`, beside float and the peers.

python -m benchmarks.training [block] [layer] [break-even]
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import qwix
from flax import linen as nn
from flax import nnx

import qjax
from benchmarks.steps import ON_CPU, print_row, run_parts, seconds, verdict
from benchmarks.timing import median_seconds
from examples.transformer import DTYPE, Block

BLOCK = (1024, 1024, 3584) if ON_CPU else (16384, 4096, 14336)  # Tokens, width, hidden width.
LAYER = (4, 256, 768) if ON_CPU else (8, 2048, 4096)  # Batch, length, width.
WIDTHS = (128, 256, 512, 1024) if ON_CPU else (512, 1024, 2048, 4096)
PRESETS = ("fp8", "fp8-delayed", "int8-training")
INT4 = {"format": "int4"}
W4A4 = qjax.Recipe(target="xla", rules=[{"weights": INT4, "activations": INT4}])
H100_GOALS = {"fp8": 14.0, "fp8-delayed": 14.0, "int8-training": 17.0, "4-bit QAT": 24.0}  # ms
# Without it, tuning Triton's matmuls takes the peers minutes, and int8 24 seconds.
WITHOUT_TRITON = {} if ON_CPU else {"xla_gpu_enable_triton_gemm": False}


class SwiGlu(nn.Module):
    width: int
    hidden: int
    dot_general_cls: Any = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        dense = functools.partial(
            nn.Dense, use_bias=False, param_dtype=DTYPE, dot_general_cls=self.dot_general_cls
        )
        return dense(self.width)(nn.silu(dense(self.hidden)(x)) * dense(self.hidden)(x))


class Step:
    """The gradients for the parameters and the input. It carries the state from call to call."""

    def __init__(
        self, apply: Callable[..., Any], params: Any, state: Any, x: jax.Array, options: Any
    ) -> None:
        def loss(params: Any, x: jax.Array, state: Any) -> tuple[jax.Array, Any]:
            y, state = apply(params, state, x)
            return jnp.square(y.astype(jnp.float32)).mean(), state

        self._arguments, self._state = (params, x), state
        step = jax.jit(jax.grad(loss, (0, 1), has_aux=True), compiler_options=options)
        compiling, self._run = seconds(lambda: step.lower(params, x, state).compile())
        self.first = compiling + seconds(lambda: jax.block_until_ready(self()))[0]
        self.temporaries = self._run.memory_analysis().temp_size_in_bytes

    def __call__(self) -> Any:
        gradients, self._state = self._run(*self._arguments, self._state)
        return gradients


def linen_step(model: nn.Module, x: jax.Array, options: Any = WITHOUT_TRITON) -> Step:
    variables = jax.jit(model.init)(jax.random.key(0), x[:16])
    state = {"qjax": variables.pop("qjax")} if "qjax" in variables else {}

    def apply(variables: Any, state: Any, x: jax.Array) -> Any:
        return model.apply(variables | state, x, mutable=list(state))

    return Step(apply, variables, state, x, options)


def nnx_step(model: nnx.Module, x: jax.Array) -> Step:
    graphdef, params, state = nnx.split(model, nnx.Param, ...)

    def apply(params: Any, state: Any, x: jax.Array) -> Any:
        model = nnx.merge(graphdef, params, state, copy=True)
        return model(x), nnx.state(model, nnx.Not(nnx.Param))

    return Step(apply, params, state, x, WITHOUT_TRITON)


def peers(model: SwiGlu) -> dict[str, nn.Module]:
    def with_qwix(forward: Any, backward: Any, **options: Any) -> nn.Module:
        rule = qwix.QtRule(weight_qtype=forward, act_qtype=forward, bwd_qtype=backward, **options)
        return qwix.quantize_model(model, qwix.QtProvider([rule]))

    return {
        "Flax FP8": model.clone(dot_general_cls=nn.fp8_ops.Fp8DirectDotGeneralOp),
        "Qwix FP8": with_qwix(jnp.float8_e4m3fn, jnp.float8_e5m2, disable_channelwise_axes=True),
        "Qwix int8": with_qwix(jnp.int8, jnp.int8),
    }


def compare(steps: Mapping[str, Step], goals: Mapping[str, float]) -> None:
    times, in_float = median_seconds(steps, rounds=7), steps["float"]
    for name, step in steps.items():
        notes = [
            f"{times[name] / times['float']:.2f}x",
            f"first step {step.first:.1f} s",
            f"temporaries {step.temporaries / in_float.temporaries:.2f}x",
        ]
        if name in goals:
            notes.append(verdict(f"{goals[name]} ms", times[name] * 1e3 <= goals[name]))
        print_row(name, {"step": times[name]}, "ms", 1e-3, *notes)


def normal(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(1), shape, DTYPE)


def block() -> None:
    print(f"  SwiGLU, {BLOCK}")
    model, x = SwiGlu(*BLOCK[1:]), normal(*BLOCK[:2])
    ours = {name: qjax.linen.wrap(model, name) for name in PRESETS}
    ours["4-bit QAT"] = qjax.linen.wrap(model, W4A4)
    steps = {name: linen_step(m, x) for name, m in ({"float": model} | ours | peers(model)).items()}
    if WITHOUT_TRITON:
        steps |= {f"{name}, no options": linen_step(ours[name], x, {}) for name in PRESETS[::2]}
    compare(steps, H100_GOALS if "H100" in jax.devices()[0].device_kind else {})


def layer() -> None:
    print(f"  Attention, norms and an MLP, {LAYER}")
    model, x = Block(LAYER[2], nnx.Rngs(0)), normal(*LAYER)
    models = {"float": model} | {name: qjax.wrap(model, name, x) for name in PRESETS}
    compare({name: nnx_step(m, x) for name, m in models.items()}, {})


def break_even() -> None:
    for width in WIDTHS:
        model, x = SwiGlu(width, 4 * width), normal(width, width)
        models = {"float": model} | {name: qjax.linen.wrap(model, name) for name in PRESETS[::2]}
        times = median_seconds({name: linen_step(m, x) for name, m in models.items()}, rounds=7)
        print_row(f"{width}x{width}x{4 * width}", times, "ms", 1e-3)


if __name__ == "__main__":
    run_parts(__doc__, {"block": block, "layer": layer, "break-even": break_even})
