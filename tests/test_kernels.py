"""The int8 kernels are exact on this backend, and their float twins have XLA's own gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from qjax.kernels import gradients, int8
from qjax.kernels.windows import Window
from tests.models.support import normal

# (input channels, groups, output channels, window): one for each path on the CPU and the GPU.
CASES = [
    (3, 1, 16, Window((7, 7), (2, 2))),
    (1, 1, 5, Window((3, 3))),
    (112, 1, 32, Window((3, 3))),
    (512, 1, 24, Window((3, 3), (2, 1))),
    (30, 3, 21, Window((2, 3), dilation=(3, 2))),
    (6, 6, 12, Window((3, 3), (1, 2), dilation=(2, 1))),
    (4, 4, 4, Window((8, 8))),
]


def int64_conv(x, weights, window):
    views = sliding_window_view(x.astype(np.int64), (window.extent(0), window.extent(1)), (1, 2))
    (sh, sw), (dh, dw) = window.strides, window.dilation
    views = views[:, ::sh, ::sw, :, ::dh, ::dw]
    groups = x.shape[3] // weights.shape[2]
    pairs = zip(
        np.split(views, groups, 3), np.split(weights.astype(np.int64), groups, 3), strict=True
    )
    return np.concatenate([np.tensordot(v, w, ([4, 5, 3], [0, 1, 2])) for v, w in pairs], -1)


@pytest.mark.parametrize(("channels", "groups", "outputs", "window"), CASES)
@pytest.mark.parametrize("kernel", [int8.conv, int8._conv_by_patches])
def test_convolutions_are_exact_even_past_float32(kernel, channels, groups, outputs, window):
    rng, run = np.random.default_rng(0), jax.jit(kernel, static_argnums=2)
    for x_high, weight_low in ((128, -127), (-120, 120)):
        x = rng.integers(-128, x_high, (2, 11, 12, channels), np.int8)
        weights = rng.integers(
            weight_low, 128, (*window.size, channels // groups, outputs), np.int8
        )
        np.testing.assert_array_equal(run(x, weights, window), int64_conv(x, weights, window))


@pytest.mark.parametrize(
    ("rows", "terms", "columns"),
    [(1, 5, 3), (20, 6, 6), (768, 41, 130), (33, 3001, 17), (64, 4096, 64)],
)
def test_matmuls_are_exact_even_past_float32(rows, terms, columns):
    rng = np.random.default_rng(0)
    x = rng.integers(-128, -100, (rows, terms), np.int8)
    weights = rng.integers(100, 128, (terms, columns), np.int8)
    np.testing.assert_array_equal(jax.jit(int8.matmul)(x, weights), x.astype(np.int64) @ weights)


@pytest.mark.parametrize(("channels", "groups", "outputs", "window"), CASES)
def test_convolution_gradients(channels, groups, outputs, window):
    x, weights = normal(6, 11, 12, channels), normal(*window.size, channels // groups, outputs)

    def both_gradients(conv):
        with jax.default_matmul_precision("highest"):
            return jax.jit(jax.grad(lambda *args: jnp.sum(conv(*args) ** 2), (0, 1)))(x, weights)

    ours = both_gradients(lambda x, w: gradients.float_conv(x, w, window, None))
    xla = both_gradients(lambda x, w: int8.convolve(x, w, window, jnp.float32))
    for actual, expected in zip(ours, xla, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


def test_max_pool_gradients_reach_the_first_maximum():
    codes = np.random.default_rng(0).integers(-128, -124, (2, 7, 8, 3), np.int8)
    window, x = Window((3, 3), (2, 2), ((1, 1), (0, 1))), codes.astype(np.float32)

    def pool(x):
        padding = ((0, 0), *window.padding, (0, 0))
        return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)

    expected, back = jax.vjp(pool, x)
    actual, our_back = jax.vjp(lambda x: gradients.at_largest_code(x, codes, window), x)
    np.testing.assert_array_equal(actual, expected)
    cotangent = normal(*expected.shape)
    np.testing.assert_allclose(our_back(cotangent), back(cotangent), atol=1e-5)
