"""Recipes with quantized gradients, and a look at the matmuls of a lowered program."""

import re

import jax
import jax.numpy as jnp
import numpy as np

import qjax

MATMUL = (((1,), (0,)), ((), ()))


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), jnp.float32)


def training(forward, backward, stochastic=False, **scaling):
    operand = {"format": forward, **scaling}
    gradients = {"format": backward, "stochastic": stochastic, **scaling}
    rule = {"weights": operand, "activations": operand, "gradients": gradients}
    return qjax.Recipe(target="xla", rules=[rule])


def there_and_back(function, a, b, cotangent=None):
    """The result and both gradients, for a cotangent that is not constant."""

    def run(a, b):
        y, back = jax.vjp(function, a, b)
        return y, *back(
            normal(*y.shape, seed=9).astype(y.dtype) if cotangent is None else cotangent
        )

    return jax.jit(run)(a, b)


def error(got, want):
    got, want = (np.asarray(x, np.float64) for x in (got, want))
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def matmul_types(function, *args, platform):
    """The element types of the operands of each matmul, when lowered for a platform."""
    text = jax.export.export(jax.jit(function), platforms=[platform])(*args).mlir_module()
    pattern = r"dot_general .*: \(tensor<(?:\d+x)*(\w+)>, tensor<(?:\d+x)*(\w+)>\)"
    return sorted(re.findall(pattern, text))
