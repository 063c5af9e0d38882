"""Narrow activations: which tensors get them, and that they ship."""

import jax
import numpy as np
import pytest
from flax import nnx

import qjax
from qjax.integer import factors, ops
from qjax.integer import graph as graphs
from qjax.kernels.windows import Window
from tests.formats.one_op import grid, one_op
from tests.models.support import (
    Net,
    assert_runtimes_agree,
    assert_same_bits,
    calibrated,
    normal,
    shaken,
)

X = normal(4, 6, 6, 2)


def forward(m, x):
    x = nnx.relu(m.norm(m.stem(x * 2 - 1)))
    y = m.point(nnx.silu(m.depth(x)))
    both = jax.numpy.concatenate([nnx.relu6(x + y), nnx.relu(m.side(y))], -1)
    x = nnx.relu(m.last(nnx.max_pool(both, (2, 2), (2, 2))))
    return m.head(x.mean((1, 2)))


def network():
    def kernel(key, shape, dtype):  # Flax's own initializer compiles for each shape.
        return jax.device_put(normal(*shape) / np.float32(np.prod(shape[:-1]) ** 0.5))

    own = {"rngs": nnx.Rngs(0), "kernel_init": kernel}
    sizes = {"stem": (2, 8, 3), "point": (8, 8, 1), "side": (8, 4, 1), "last": (12, 8, 3)}
    layers = {k: nnx.Conv(a, b, (n, n), **own) for k, (a, b, n) in sizes.items()}
    layers["depth"] = nnx.Conv(8, 8, (3, 3), feature_group_count=8, **own)
    layers |= {"norm": nnx.BatchNorm(8, rngs=own["rngs"]), "head": nnx.Linear(8, 3, **own)}
    return shaken(Net(forward, **layers))


def rule(bits, learned=False, **fields):
    format = {"format": f"int{bits}", "learned": learned}
    return {"weights": format, "activations": format, **fields}


def widths_read(rules):
    wrapped = qjax.wrap(network(), qjax.Recipe(rules=rules), X)
    call = qjax.nnx.verbs.prepare_as_example(wrapped, None, qjax.Arguments(X))
    graph = qjax.wrapping.integer.lift_call(*call).graph
    found = {node.name: [graph.bits[name] for name in node.inputs] for node in graph.nodes}
    return found | {"output": [graph.bits[port.name] for port in graph.outputs]}


def test_a_rule_for_all_narrows_the_products_but_the_first():
    read = widths_read([rule(4)])
    narrow = {name for name, bits in read.items() if bits == [4]}
    assert {"depth", "point", "side", "last", "head"} <= narrow
    assert read["stem"] == read["output"] == read["depth/table"] == read["last/scaled_sum"] == [8]
    assert read["point/add"] == [8, 8]


def test_rules_can_narrow_the_first_layer_the_output_and_other_ops():
    others = {"ops": ["add", "output"], "activations": {"format": "int6"}}
    read = widths_read([rule(3, match="stem"), others, rule(4)])
    assert (read["stem"], read["point/add"], read["output"]) == ([3], [6, 6], [6])


def test_narrow_models_ship_with_the_same_bits_and_no_wider_codes(tmp_path):
    named = [rule(2, True, match="last"), rule(3, match="point"), rule(5, ops=["add", "output"])]
    recipe = qjax.Recipe(rules=[*named, rule(4, learned=True)])
    wrapped, rng = calibrated(network(), X, recipe=recipe), np.random.default_rng(0)
    for step in wrapped.qjax.learned.values():
        step[...] = jax.numpy.asarray(rng.normal(0, 0.03, step.shape), np.float32)
    converted = assert_same_bits(wrapped, tmp_path, X * 2)
    codes = jax.jit(graphs.run, static_argnums=0)(
        converted.graph, converted.numbers, [converted.quantize_inputs(X * 2)]
    )
    for node in converted.graph.nodes:
        half = 2 ** (node.bits - 1)
        assert -half <= int(codes[node.name].min()) < int(codes[node.name].max()) < half
        if isinstance(node.op, ops.Conv | ops.Dense):
            top = recipe.rule_for(node.name, "conv").weights.spec().qmax
            assert np.abs(converted.constants[f"{node.name}:weights"]).max() == top


@pytest.mark.parametrize("op", [ops.Dense(), ops.Conv(Window((1, 1)))])
def test_fractions_from_a_half_up_round_alike_in_every_runtime(op):
    numerator = np.int32([*range(32, 260), 1000, 8000])
    weights = np.ones((1, 1, 1, len(numerator))[-2 if op == ops.Dense() else 0 :], np.int8)
    codes = np.arange(-128, 128, dtype=np.int8).reshape(1, 16, 16, 1)
    for zero_point, centre in ((-128, 128), (-128, 384), (127, -128), (127, -384)):
        grids, bias = (grid(0.3, 0), grid(0.07, zero_point)), np.full_like(numerator, centre)
        constants = {"weights": weights, "bias": bias, "offset": bias}
        constants |= {"numerator": numerator, "clamp": np.int8([-128, 127])}
        constants["divisor"] = np.full_like(numerator, factors.ODD_DIVISOR)
        constants |= op.describe(ops.Site(grids[:1], grids[1], constants))
        assert_runtimes_agree(one_op(op, codes.shape, grids=grids, **constants), codes)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rules": [{"activations": {"format": "uint4"}}]}, "activations are int2 to"),
        ({"rules": [{"weights": {"narrow": False}}]}, "LiteRT forbids -128"),
        ({"rules": [{"activations": {"narrow": False}}]}, "no choice of activations.narrow"),
        ({"target": "xla", "rules": [rule(4, True)]}, "only an integer model learns"),
        ({"target": "xla", "rules": [rule(4, ops="add")]}, "quantizes the op 'add'"),
    ],
)
def test_what_a_target_cannot_do_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        qjax.Recipe(**fields)
