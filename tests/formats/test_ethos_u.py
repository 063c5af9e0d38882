"""The check for Ethos-U targets against Vela itself, which compiles but runs nothing."""

import functools
import importlib.util
import itertools

import jax
import numpy as np
import pytest
from flax import nnx

import qjax
from examples.demo import ResidualCnn
from examples.resnet18 import ResNet18
from qjax import runtimes
from qjax.files import ethos_u
from qjax.files.ethos_u.constraints import CONSTRAINTS
from qjax.files.ethos_u.ramps import as_ramps
from qjax.files.tflite.tables import built_in
from qjax.integer import ops
from qjax.kernels.windows import Window
from tests.formats import op_cases, vela, wide_cases
from tests.formats.one_op import (
    UNCLAMPED,
    add,
    conv,
    grid,
    mean,
    mul,
    one_op,
    random_codes,
    softmax,
    table,
    weighted,
)
from tests.models.support import calibrated, normal, shaken

needs_vela = pytest.mark.skipif(not importlib.util.find_spec("ethosu"), reason="needs ethos-u-vela")
CODES = np.arange(-128, 128, dtype=np.int8).reshape(2, 128)
SHUFFLED = np.random.default_rng(0).permutation(CODES.ravel())
SAME = ((1, 1), (1, 1))
EVERY_FILE = list(itertools.product(ethos_u.TARGETS, ethos_u.SUFFIXES))
MATRICES = (2, 2, 5, 40), (2, 2, 40, 19)


def function_table(function, x=(0.04, -9), y=(0.02, -100)):
    return table(qjax.lut.build(function, *x, *y).entries, grids=[grid(*x), grid(*y)])


def dense(inputs):
    return weighted(ops.Dense(rounding="double"), (1, inputs), (inputs, 1))


def heavy_conv(channels):
    weights = np.full((2, 2, channels, 2), 127, np.int8)
    return weighted(ops.Conv(Window((2, 2)), rounding="double"), (1, 2, 2, channels), weights)


def pool(kind, shape, *window):
    return one_op(kind(Window(*window)), shape, clamp=UNCLAMPED)


def scaled_sum(shape, *window):
    return weighted(ops.ScaledSum(Window(*window), rounding="double"), shape, shape[-1:])


def stepped(*steps):
    return one_op(ops.Slice(tuple((None, None, step) for step in steps)), (4,) * len(steps))


@functools.cache
def models_around_the_limits():
    return {
        "widest dense": dense(2**16),
        "too wide a dense": dense(2**16 + 1),
        "heaviest conv": heavy_conv(2**14),
        "too heavy a conv": heavy_conv(2**14 + 1),
        "patches": conv((1, 16, 16, 4), (4, 4), strides=(4, 4)),
        "padded stride 3": conv((1, 16, 16, 4), (3, 3), strides=(3, 3), padding=SAME),
        "padded stride 4": conv((1, 17, 17, 4), (3, 3), strides=(4, 4), padding=SAME),
        "dilated stride 4": conv((1, 17, 17, 4), (3, 3), strides=(4, 1), dilation=(2, 2)),
        "depthwise stride 4": conv((1, 16, 16, 4), (4, 4), groups=4, strides=(4, 4)),
        "grouped stride 4": conv((1, 16, 16, 4), (4, 4), groups=2, strides=(4, 4)),
        "sum with stride 4": scaled_sum((1, 17, 17, 4), (3, 3), (4, 4), SAME),
        "padded max pool": pool(ops.MaxPool, (1, 17, 17, 4), (3, 3), (4, 4), SAME),
        "tallest pool": pool(ops.MaxPool, (1, 260, 2, 4), (256, 1)),
        "too tall a pool": pool(ops.MaxPool, (1, 260, 2, 4), (257, 1)),
        "average of 8": pool(ops.AveragePool, (1, 17, 3, 4), (8, 1), (1, 1), ((3, 4), (0, 0))),
        "average of 9": pool(ops.AveragePool, (1, 17, 3, 4), (9, 1), (1, 1), ((4, 4), (0, 0))),
        "longest mean": mean((1, 4096, 1, 2), (1,)),
        "too long a mean": mean((1, 2**16 + 1, 1, 2), (1,)),
        "mean of a batch": mean((2, 7, 7, 8), (1, 2)),
        "mean of channels": mean((1, 7, 7, 8), (3,)),
        "most rows of softmax": softmax((1, 256, 256, 2)),
        "too many rows of softmax": softmax((1, 256, 257, 2)),
        "steps over space": stepped(1, 2, 3, 1),
        "steps over channels": stepped(1, 1, 1, 2),
        "steps backwards": stepped(1, -1, 1, 1),
        "large transpose": one_op(ops.Transpose((0, 3, 1, 2)), (1, 300, 400, 2)),
        "large transpose of a batch": one_op(ops.Transpose((0, 3, 1, 2)), (2, 300, 400, 2)),
        "smooth table": function_table(jax.nn.gelu),
        "logistic": function_table("logistic", y=(1 / 256, -128)),
        "shuffled table": table(SHUFFLED),
        "add": add((2, 3, 4, 5), (2, 1, 1, 5)),
        "scalars": mul((), ()),
        "matmul": wide_cases.matmul(*MATRICES),
        "int16 matmul": wide_cases.product(ops.MatMul16, *MATRICES),
        "int16 table": wide_cases.table(),
        "lookup": wide_cases.lookup((2, 9), 3, 2),
        "padded indices": wide_cases.moved(
            ops.Pad(((1, 2),)), (5,), on=wide_cases.INDICES, value=np.int32(7)
        ),
        "int16 padded stride 4": wide_cases.conv(
            (1, 9, 9, 4), (3, 3), strides=(4, 4), padding=SAME
        ),
        "other int16 ops": op_cases.side_by_side(
            {
                "dense": wide_cases.weighted(ops.Dense16(), (2, 3, 37), (37, 7)),
                "sum": wide_cases.weighted(
                    ops.ScaledSum16(Window((4, 4), (4, 4))), (1, 8, 8, 2), (2,)
                ),
                "widening": wide_cases.rescale(grid(0.3, -9), wide_cases.wide(8)),
                "narrowing": wide_cases.rescale(wide_cases.wide(), grid(0.01, -9)),
            }
        ),
        "norm": wide_cases.normalizing(ops.Normalize(48, True, 1e-4), (1, 5, 48)),
        "masked softmax": wide_cases.normalizing(ops.MaskedSoftmax(5), (1, 2, 5, 5), (1, 1, 1, 5)),
    }


@needs_vela
@pytest.mark.parametrize("suffix", ethos_u.SUFFIXES)
@pytest.mark.parametrize("target", ethos_u.TARGETS)
def test_vela_agrees_on_both_sides_of_every_limit(target, suffix, tmp_path):
    models = dict(models_around_the_limits())
    if suffix == ".tosa":  # Vela documents this limit for TOSA too, but does not enforce it.
        assert ethos_u.fallbacks(models.pop("too heavy a conv"), target, suffix)
    found = {name: ethos_u.fallbacks(model, target, suffix) for name, model in models.items()}
    paths = [tmp_path / f"{name}{suffix}" for name in models]
    for (name, model), path in zip(models.items(), paths, strict=True):
        if found[name]:
            qjax.export(ethos_u.adapted(model, target, suffix), path)
        else:
            qjax.export(model, path, target=target)
    verdicts = zip(models, vela.complaints(paths, target), strict=True)
    assert {name: said for name, said in verdicts if bool(said) != bool(found[name])} == {}


def test_every_constraint_has_a_model_that_breaks_it():
    cases = itertools.product(models_around_the_limits().values(), ethos_u.SUFFIXES)
    broken = {f.needs for m, suffix in cases for f in ethos_u.fallbacks(m, "ethos-u55", suffix)}
    assert broken == {constraint.needs for constraint in CONSTRAINTS}


def random_resnet18():
    """Random weights, filled in on the host, where that needs no compiling."""
    model = nnx.eval_shape(lambda: ResNet18(nnx.Rngs(0)))
    for _, variable in nnx.to_flat_state(nnx.state(model)):
        gain = np.sqrt(2 / np.prod(variable.shape[:-1]))
        variable.set_value(jax.device_put(normal(*variable.shape) * np.float32(gain)))
    return model


@needs_vela
@pytest.mark.parametrize(
    ("make", "side", "channels", "recipe", "files"),
    [
        (lambda: ResidualCnn(28, nnx.Rngs(0)), 28, 1, "w4a4", EVERY_FILE),
        (random_resnet18, 224, 3, "int8", [("ethos-u55", ".tflite"), ("ethos-u85", ".tosa")]),
    ],
    ids=["cnn", "resnet18"],
)
def test_the_examples_go_to_the_npu_whole(make, side, channels, recipe, files, tmp_path):
    model = shaken(make())
    model.eval()
    converted = qjax.convert(calibrated(model, normal(1, side, side, channels), recipe=recipe))
    for target, suffix in EVERY_FILE:
        assert ethos_u.fallbacks(converted, target, suffix) == []
    for target, suffix in files:
        qjax.export(converted, path := tmp_path / f"model{suffix}", target=target)
        assert vela.complaints([path], target) == [""]


def assert_same_codes_everywhere(model, path, codes, **options):
    qjax.export(model, path, **options)
    for runtime in runtimes.installed(path.suffix):
        np.testing.assert_array_equal(runtime.open(path)(codes)[0], model.run(codes), runtime.name)


@pytest.mark.parametrize(
    "make",
    [
        lambda: function_table(jax.nn.silu),
        lambda: function_table(jax.nn.gelu, (0.1, 127), (0.001, 90)),
        lambda: function_table(lambda x: -x, (0.3, -128), (0.41, 127)),
        lambda: table(np.where(abs(CODES.ravel() + 0.5) < 9, 127, -128)),
        lambda: table(np.full(256, 5)),
    ],
    ids=["silu", "gelu", "falling", "jumps", "flat"],
)
def test_a_table_keeps_every_code_as_convolutions(make, tmp_path):
    assert_same_codes_everywhere(make(), tmp_path / "model.tflite", CODES, target="ethos-u55")


def test_a_straight_table_is_one_ramp():
    assert len(as_ramps((np.arange(256) * 3 + 1) // 7)) == 1


@pytest.mark.parametrize("suffix", ethos_u.SUFFIXES)
def test_a_sum_keeps_its_codes_with_shorter_strides(suffix, tmp_path):
    op = ops.ScaledSum16(Window((4, 5), (4, 5), ((0, 1), (1, 1))))
    model, path = wide_cases.weighted(op, (1, 19, 23, 8), (8,)), tmp_path / f"model{suffix}"
    assert_same_codes_everywhere(model, path, *random_codes(model), target="ethos-u55")


@pytest.mark.parametrize(("name", "y"), [("logistic", (1 / 256, -128)), ("tanh", (1 / 128, 0))])
def test_built_in_activations_are_used_only_where_all_runtimes_agree(name, y, tmp_path):
    rng, used = np.random.default_rng(0), []
    inputs = [(2 ** rng.uniform(-10, 2), rng.integers(-128, 128)) for _ in range(20)]
    for x in [*inputs, (2.0688593, -81)]:
        model = function_table(name, x, y)
        used.append(built_in(model.constants["layer:entries"], grid(*x), grid(*y)))
        assert_same_codes_everywhere(model, tmp_path / "model.tflite", CODES)
    assert set(used) == {name.upper(), None}


def test_the_error_names_the_op_the_cause_and_the_way_out(tmp_path):
    message = r"ethos-u55.*fall to the CPU:\n  'layer' \(table\) needs .*runs\. Export a \.tosa"
    with pytest.raises(qjax.UnsupportedOpError, match=message):
        qjax.export(table(SHUFFLED), tmp_path / "model.tflite", target="ethos-u55")
    tables = op_cases.side_by_side(dict.fromkeys("abcdef", wide_cases.table()))
    with pytest.raises(
        qjax.UnsupportedOpError, match=r"instead\. The same for 'b/layer', .*2 more\.\n.*adapted"
    ):
        qjax.export(tables, tmp_path / "model.tflite", target="ethos-u55")
    with pytest.raises(ValueError, match="ethos-u55"):
        qjax.export(table(SHUFFLED), tmp_path / "model.tflite", target="ethos-u56")
    with pytest.raises(ValueError, match=r"\.tflite and \.tosa files"):
        qjax.export(table(SHUFFLED), tmp_path / "model.safetensors", target="ethos-u55")
    assert not list(tmp_path.iterdir())
