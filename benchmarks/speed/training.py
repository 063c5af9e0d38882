"""Training: an Adam step through quantization, and both passes in 8 bits."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import qwix
from flax import linen as nn
from flax import nnx

import qjax
from benchmarks.speed import models
from benchmarks.speed.feature import DTYPE, ON_CPU, Call, Feature, normal, sizes
from examples.demo import ResidualCnn
from examples.resnet18 import ResNet18
from examples.transformer import VOCABULARY, Transformer

SCALE = 1 if ON_CPU else 8
# Both libraries quantize the four dense layers of each block, symmetrically, and no gradient.
FOR_XLA: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "W8A8": (
        {"weights": {"format": "int8"}, "activations": {"format": "int8"}},
        {"weight_qtype": "int8", "act_qtype": "int8"},
    ),
    "W4": (
        {"weights": {"format": "int4", "block_size": 128}},
        {"weight_qtype": "int4", "tile_size": 128},
    ),
}
INT4 = {"format": "int4"}
QWIX_FP8 = {"weight_qtype": jnp.float8_e4m3fn, "act_qtype": jnp.float8_e4m3fn}
QWIX_FP8 |= {"bwd_qtype": jnp.float8_e5m2, "disable_channelwise_axes": True}
# The recipe, Qwix's rule, and the goal on an H100.
BOTH_PASSES: dict[str, tuple[Any, dict[str, Any] | None, float]] = {
    "`fp8`": ("fp8", QWIX_FP8, 14e-3),
    "`fp8-delayed`": ("fp8-delayed", None, 14e-3),
    "`int8-training`": (
        "int8-training",
        dict.fromkeys(("weight_qtype", "act_qtype", "bwd_qtype"), jnp.int8),
        17e-3,
    ),
    "W4A4": (qjax.Recipe(target="xla", rules=[{"weights": INT4, "activations": INT4}]), {}, 24e-3),
}
# Without it, tuning Triton's matmuls takes the peers minutes, and int8 24 seconds.
WITHOUT_TRITON = None if ON_CPU else {"xla_gpu_enable_triton_gemm": False}


def adam_step(model: nnx.Module, x: jax.Array) -> Call:
    """On flat arrays, which leaves out the time that Flax takes to walk the model."""
    model.train()
    graphdef, state = nnx.split((model, nnx.Optimizer(model, optax.adam(1e-4), wrt=nnx.Param)))
    arrays, tree = jax.tree.flatten(state)

    def step(arrays: list[jax.Array], x: jax.Array) -> list[jax.Array]:
        def loss(model: nnx.Module) -> jax.Array:
            logits = model(x).astype(jnp.float32)
            labels = jnp.arange(logits[..., 0].size).reshape(logits.shape[:-1]) % 10
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        model, optimizer = nnx.merge(graphdef, tree.unflatten(arrays))
        optimizer.update(model, nnx.grad(loss)(model))
        return jax.tree.leaves(nnx.state((model, optimizer)))

    return Call(step, (arrays, x))


@functools.lru_cache(1)
def for_devices(build: Any, recipe: str, *shape: int) -> dict[str, nnx.Module]:
    """Qwix rounds around float ops, with its `OdmlQatProvider`. It has no int16."""
    model, x = models.filled(build), normal(2, *shape)
    found = {"float": model, "qjax": models.calibrated(model, recipe, x)}
    if qtype := {"int8": "int8", "w4a4": "int4", "w4a4-gptq": "int4"}.get(recipe):
        rule = qwix.QuantizationRule(weight_qtype=qtype, act_qtype=qtype)
        found["Qwix"] = models.with_qwix(model, qwix.OdmlQatProvider([rule], strict=False), x)
    return found


def integer(build: Any, recipe: str, *shape: int) -> dict[str, Call]:
    x = normal(*shape)
    return {name: adam_step(m, x) for name, m in for_devices(build, recipe, *shape[1:]).items()}


def for_xla(name: str, batch: int, length: int, layers: int, width: int) -> dict[str, Call]:
    model, (ours, theirs) = models.filled(Transformer, layers, width), FOR_XLA[name]
    x = jnp.asarray(np.random.default_rng(0).integers(VOCABULARY, size=(batch, length)), jnp.int32)
    recipe = qjax.Recipe(target="xla", rules=[{"match": "blocks", "ops": "dense", **ours}])
    provider = qwix.QtProvider([qwix.QtRule(module_path="blocks/.*/(qkv|out|up|down)", **theirs)])
    found = {"float": model, "qjax": qjax.wrap(model, recipe, x)}
    found["Qwix"] = models.with_qwix(model, provider, x)
    return {name: adam_step(model, x) for name, model in found.items()}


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


def gradients(model: nn.Module, x: jax.Array) -> Call:
    """For the parameters and the input, with the state that the next call would take."""
    variables = jax.jit(model.init)(jax.random.key(0), x[:16])
    state = {"qjax": variables.pop("qjax")} if "qjax" in variables else {}

    def loss(variables: Any, x: jax.Array, state: Any) -> tuple[jax.Array, Any]:
        y, state = model.apply(variables | state, x, mutable=list(state))
        return jnp.square(y.astype(jnp.float32)).mean(), state

    if state:  # A first step, whose history is empty, takes longer.
        state = jax.jit(loss)(variables, x[:16], state)[1]
    return Call(jax.grad(loss, (0, 1), has_aux=True), (variables, x, state), options=WITHOUT_TRITON)


def both_passes(name: str, tokens: int, width: int, hidden: int) -> dict[str, Call]:
    model, (recipe, rule, _) = SwiGlu(width, hidden), BOTH_PASSES[name]
    found = {"float": model, "qjax": qjax.linen.wrap(model, recipe)}
    if rule is None:
        found["Flax"] = model.clone(dot_general_cls=nn.fp8_ops.Fp8DirectDotGeneralOp)
    elif rule:
        found["Qwix"] = qwix.quantize_model(model, qwix.QtProvider([qwix.QtRule(**rule)]))
    x = normal(tokens, width, dtype=DTYPE)
    return {name: gradients(model, x) for name, model in found.items()}


def on_images(name: str, build: Any, recipe: str, *inputs: tuple, **options: Any) -> Feature:
    build, options = functools.partial(integer, build, recipe), {"eager": []} | options
    return Feature(f"`{recipe}` {name}", build, "{}x{}x{}", sizes(*inputs), **options)


FEATURES = [
    *(
        on_images(
            "CNN",
            models.cnn,
            recipe,
            *((2, 8, 8, 3), (5, 21, 19, 3), (16 if ON_CPU else 256, 32, 32, 3)),
            goals={"large": 1.0} if ON_CPU and recipe == "int8" else {},
            eager=["small"] * (recipe == "int8"),
        )
        for recipe in ("int8", "w4a4", "w4a4-gptq")
    ),
    *(
        on_images(name, build, recipe, *((n, 28, 28, 1) for n in (1, 13, 64 * SCALE)), **options)
        for name, build, recipe, options in (
            ("demo network", functools.partial(ResidualCnn, 28), "int8", {}),
            ("vision transformer", models.vision_transformer, "int8", {}),
            ("vision transformer", models.vision_transformer, "int16x8", {"is_default": False}),
        )
    ),
    on_images(
        "ResNet-18",
        ResNet18,
        "int8",
        *((1, 32, 32, 3), (3, 97, 97, 3), (8, 112, 112, 3) if ON_CPU else (64, 224, 224, 3)),
        is_default=False,
    ),
    Feature(
        "`int8` MLP of 24 layers",
        functools.partial(integer, functools.partial(models.mlp, 24, 256), "int8"),
        "{}x{}",
        {"large": (256 * SCALE, 256)},
        eager=[],
    ),
    *(
        Feature(
            f"{name} transformer",
            functools.partial(for_xla, name),
            "{}x{} by {} of {}",
            sizes(
                (1, 16, 1, 128), (3, 37, 1, 384), (4, 128, 1, 512) if ON_CPU else (16, 512, 1, 4096)
            ),
            eager=["small"] * (name == "W8A8"),
        )
        for name in FOR_XLA
    ),
    *(
        Feature(
            f"{name} SwiGLU",
            functools.partial(both_passes, name),
            "{}x{}x{}",
            sizes(
                (128, 128, 512),
                (333, 301, 1003),
                (256, 1024, 3584) if ON_CPU else (16384, 4096, 14336),
            ),
            {} if ON_CPU else {"large": goal},
            eager=["small"],
            is_default=name != "W4A4" or not ON_CPU,
        )
        for name, (_, _, goal) in BOTH_PASSES.items()
    ),
]
