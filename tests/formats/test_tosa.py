""".tosa files against tosa-tools. The layers that qjax trains are in tests/models."""

import json
import re
import struct
import subprocess
import time
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import qjax
from qjax.files import tosa
from qjax.files.tosa import block
from qjax.files.tosa.elements import ELEMENTS
from qjax.integer import ops
from qjax.kernels.windows import Window
from qjax.runtimes import tosa as runtime
from tests.formats import op_cases, wide_cases
from tests.formats.one_op import (
    UNCLAMPED,
    add,
    conv,
    factor,
    grid,
    mean,
    mul,
    one_op,
    random_codes,
    softmax,
    table,
    weighted,
)

(REFERENCE,) = runtime.RUNTIMES
needs_tools = pytest.mark.skipif(
    not REFERENCE.is_installed(), reason=f"needs tosa-tools: {REFERENCE.how_to_install}"
)
EVERY_CODE = np.arange(-128, 128, dtype=np.int8)[:, None]


def tool(name, *arguments):
    return subprocess.run([runtime.programs() / name, *arguments], capture_output=True, text=True)


def run(model, folder, *codes):
    qjax.export(model, folder / "model.tosa")
    return REFERENCE.open(folder / "model.tosa")(*codes)[0]


def assert_exact(model, folder, *codes):
    codes = codes or random_codes(model)
    expected = np.asarray(model.run(*codes))
    assert len(np.unique(expected)) > min(expected.size // 4, 2)
    np.testing.assert_array_equal(run(model, folder, *codes), expected, strict=True)
    (for_npus := folder / "npu.tosa").write_bytes(
        tosa.encode(model, "", double_round=True)[".tosa"]
    )
    np.testing.assert_array_equal(REFERENCE.open(for_npus)(*codes)[0], expected, strict=True)
    assert tosa.inexact(model) == {}


def scaling(factors, rounding, bias=0):
    """A dense layer whose sums are its one input less 3, plus `bias`."""
    weights, op = np.ones((1, len(factors)), np.int8), ops.Dense(rounding=rounding)
    return weighted(op, EVERY_CODE.shape, weights, factors, np.broadcast_to(bias, len(factors)))


def average_pool(*window, clamp=UNCLAMPED):
    return one_op(ops.AveragePool(Window(*window)), (2, 11, 12, 9), clamp=clamp)


MODELS = {
    "rows that no window reaches": lambda: conv((2, 9, 12, 3), (2, 3), strides=(4, 5)),
    "padding that no window reaches": lambda: conv(
        (2, 9, 10, 4), (3, 3), 6, 2, strides=(3, 2), padding=((1, 3), (4, 1)), dilation=(2, 1)
    ),
    "more groups than CONCAT takes": lambda: conv((1, 3, 3, 140), (2, 2), 70, 70),
    "depth multiplier": lambda: conv((2, 5, 5, 3), (2, 2), 12, 3),
    "add": lambda: add((4, 50, 9), (4, 1, 9)),
    "subtract": lambda: add((300, 1), (1, 200), subtract=True),
    "mul": lambda: mul((300, 1), (1, 200)),
    "mul of scalars": lambda: mul((), ()),
    "mean": lambda: mean((9, 4, 8, 50), (1, 2)),
    "average pool with ties": lambda: average_pool((2, 3), (2, 2), clamp=np.int8([-40, 50])),
    "padded average pool": lambda: average_pool((4, 5), (2, 3), ((1, 2), (2, 2))),
    "max pool of padding alone": lambda: one_op(
        ops.MaxPool(Window((2, 2), (1, 2), ((2, 0), (0, 3)))), (1, 5, 6, 4)
    ),
    "max over more than a window holds": lambda: one_op(
        ops.MaxPool(Window((1, 9000))), (1, 1, 9000, 1)
    ),
    "softmax": lambda: softmax((500, 7)),
    "flat softmax": lambda: softmax((40, 3, 30), 0.004),
    "table": lambda: table(np.random.default_rng(0).permutation(EVERY_CODE[:, 0]), (8, 200)),
    "slice": lambda: one_op(ops.Slice(((8, 0, -3), (1, None, 2), (None, None, -1))), (9, 8, 7)),
    "transpose": lambda: one_op(ops.Transpose((2, 0, 1)), (2, 3, 4)),
    "pad": lambda: one_op(ops.Pad(((1, 0), (2, 3))), (4, 5), value=np.int8(-77)),
    "strange name": lambda: one_op(ops.Reshape((-1,)), (4, 5), name='output_0\0"\n\udc80é'),
}


@needs_tools
@pytest.mark.parametrize("name", MODELS)
def test_ops_are_exact_and_in_the_base_profile(name, tmp_path):
    assert_exact(MODELS[name](), tmp_path)
    assert validate(tmp_path / "model.tosa") == ""


@needs_tools
@pytest.mark.parametrize("extensions", ["int16", "int16,doubleround"])
def test_wide_ops_are_exact_and_need_only_their_extensions(extensions, tmp_path):
    model, path = wide_cases.corners(), tmp_path / "model.tosa"
    path.write_bytes(tosa.encode(model, "", "doubleround" in extensions)[".tosa"])
    op_cases.assert_exact(REFERENCE.open(path), model)
    op_cases.assert_exact(REFERENCE.open(path), model, wide_cases.extremes(model))
    # TOSA's conformance suite has int16 CONCAT in that extension, but tosa-opt's table does not.
    errors = re.findall("error: (.*?) op", validate(path, f"extensions={extensions}"))
    assert set(errors) <= {"'tosa.concat'"}
    assert extensions.split(",")[-1] in validate(path, "extensions=int16" * ("," in extensions))


@needs_tools
def test_an_index_without_a_row_gets_the_nearest(tmp_path):
    model = wide_cases.lookup((4,), 3)
    rows = run(model, tmp_path, np.int32([-(2**31), -1, 11, 2**31 - 1]))
    np.testing.assert_array_equal(rows, model.constants["layer:codes"][[0, 0, -1, -1]])


def validate(path, extensions=""):
    text = path.with_suffix(".mlir")
    assert tool("tosa-translate", "--deserialize", path, "-o", text).returncode == 0
    target = (
        f"--tosa-attach-target=specification_version=1.0 profiles=pro_int level=8k {extensions}"
    )
    return tool("tosa-opt", text, target, "--tosa-validate=strict-op-spec-alignment").stderr


@needs_tools
@pytest.mark.parametrize("rounding", ["double", "float64"])
def test_imported_roundings_are_exact_on_ties(rounding, tmp_path):
    factors = [*2.0 ** -np.arange(-2, 8), 3 / 8, 5 / 64, 0.1, 0.3, 0.7, 1.5, 1 / 6, 1e-12]
    model = scaling(factors, rounding)
    assert_exact(model, tmp_path, EVERY_CODE)
    c = model.numbers.constants["layer"]
    sums = EVERY_CODE.astype(np.int32) - 3
    single = qjax.fixed_point.requantize(sums, c["multiplier"], c["shift"], "single")
    assert np.any(np.clip(single - 7, -128, 127) != model.run(EVERY_CODE))


@needs_tools
@pytest.mark.parametrize("rounding", ["double", "float64"])
def test_sums_beyond_the_range_of_rescale_saturate(rounding, tmp_path):
    model = scaling([0.01, 0.01, 100, 100, 0.3], rounding, [2**31 - 999, -(2**30), 2**24, 0, 0])
    assert_exact(model, tmp_path, EVERY_CODE)


@needs_tools
def test_inexact_names_a_float64_factor_that_really_differs(tmp_path):
    # So small a factor steps once in millions of sums, more finely than 31 bits can place.
    scale, scale_out = np.float32(1.1e-7), np.float32(0.7)
    real = 0.5 * float(scale) / float(scale_out)
    ties = np.rint((np.arange(-120, 120) + 0.5) / real)
    model = scaling([scale] * len(ties), "float64", ties)
    model.numbers.grids["layer"] = grid(scale_out, -7)
    model.numbers.constants["layer"].update(factor(np.full(len(ties), real)))
    assert "at most 1 step" in tosa.inexact(model)["layer"]
    difference = run(model, tmp_path, EVERY_CODE).astype(int) - model.run(EVERY_CODE)
    assert np.abs(difference).max() == 1
    model.numbers.constants["layer"]["bias"][:] = 0  # Now no sum comes near a tie.
    assert tosa.inexact(model) == {}


@needs_tools
def test_softmax_of_many_equal_values(tmp_path):
    codes = np.full((6, 1200), -128, np.int8)
    for row, count in enumerate((1, 3, 255, 511, 512, 1200)):
        codes[row, :count] = 127
    assert_exact(softmax(codes.shape), tmp_path, codes)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: one_op(ops.Reshape((1,) * 6 + (4,)), (4,)), "up to 6 axes"),
        (lambda: conv((1, 1, 8200, 1), (1, 8193)), "longer than 8192"),
        (lambda: softmax((1, 4096)), "can overflow"),
        (lambda: scaling([1e-8], "double", 2**30), "larger than RESCALE takes"),
        (lambda: one_op(ops.Slice(((2, 2, 1),)), (4,)), "empty"),
        (lambda: wide_cases.product(ops.MatMul16, (1, 1, 1, 4), (1, 1, 4, 1), 1), "65,536 times"),
    ],
)
def test_what_tosa_cannot_hold_is_refused_by_name(make, cause, tmp_path):
    with pytest.raises(qjax.UnsupportedOpError, match=f"'layer' cannot.*{cause}"):
        qjax.export(make(), tmp_path / "model.tosa")
    assert not list(tmp_path.iterdir())


@needs_tools
def test_the_runtime_reports_a_bad_call_and_carries_on(tmp_path):
    model = MODELS["transpose"]()
    with pytest.raises(RuntimeError, match=r"could not run .*model\.tosa"):
        run(model, tmp_path, np.zeros((5, 5), np.int8))
    assert_exact(model, tmp_path)


@needs_tools
def test_the_runtime_is_found_by_variable_or_on_the_path(tmp_path, monkeypatch):
    folder = runtime.programs()
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv(runtime.VARIABLE, str(tmp_path))
    assert not REFERENCE.is_installed()
    monkeypatch.delenv(runtime.VARIABLE)
    assert runtime.programs() == folder


def samples():
    """An odd number of values of each type, with both ends of its range."""
    rng, found = np.random.default_rng(0), {}
    for element in ELEMENTS:
        if element.name.startswith("INT"):
            low, high = element.limits or (-(2 ** (element.bits - 1)), 2 ** (element.bits - 1) - 1)
            values = [low, high, *rng.integers(low, high, 13)]
        elif element.name == "BOOL":
            values = rng.random(15) < 0.5
        else:
            limits = ml_dtypes.finfo(element.dtype)
            values = [limits.min, limits.max, limits.smallest_subnormal, *rng.normal(size=12)]
        found[element.name] = np.array(values).astype(element.dtype).reshape(3, 5)
    return found


def assert_equal_constants(actual, expected):
    def described(arrays):
        return {name: (a.dtype, a.shape, a.tobytes()) for name, a in arrays.items()}

    assert described(actual) == described(expected)


def test_constants_come_back_bit_for_bit(tmp_path):
    constants = samples() | {"scalar": np.float32(-0.0), "nan": np.float16([np.nan, np.inf])}
    constants["view"] = constants["INT16"].T[::2]
    tosa.write_constants(tmp_path / "c.tosa", constants)
    assert_equal_constants(tosa.read_constants(tmp_path / "c.tosa"), constants)


_WITH_THEIR_SERIALIZER = """
import json, pathlib, sys
import ml_dtypes, numpy as np
from tosa_tools import tosa_serializer as ts

folder = pathlib.Path(sys.argv[1])
theirs, ours = ts.TosaSerializer("", targetMinor=0, targetDraft=False), ts.TosaSerializer("")
assert ours.loadTosaFlatbuffer(str(folder / "ours.tosa"))
for name, (dtype, values) in json.loads(sys.argv[2]).items():
    dtype = np.int8 if dtype == "int4" else getattr(ml_dtypes, dtype, dtype)
    wanted = theirs.addConst([3, 5], getattr(ts.DType, name), np.array(values).astype(dtype), name)
    found = ours.regions[0].basicBlocks[0].getTensorByName(name)
    assert (found.dtype, list(found.shape)) == (wanted.dtype, [3, 5]), name
    assert bytes(found.data).ljust(len(wanted.data), bytes(1)) == bytes(wanted.data), name
(folder / "theirs.tosa").write_bytes(theirs.serialize())
capped = ts.TosaSerializer("", fb_size_cap=2000)  # It stores the data after the flatbuffer.
capped.addConst([3000], ts.DType.INT16, np.arange(3000, dtype=np.int16), "long")
(folder / "capped.tosa").write_bytes(capped.serialize())
assert all(int(getattr(ts.Op, name)) == code for name, code in json.loads(sys.argv[3]).items())
"""


@needs_tools
def test_constants_agree_with_the_serializer_of_tosa_tools(tmp_path):
    tosa.write_constants(tmp_path / "ours.tosa", samples())
    values = {name: (a.dtype.name, a.astype(float).tolist()) for name, a in samples().items()}
    arguments = tmp_path, json.dumps(values), json.dumps(block.OPERATORS)
    result = tool("python", "-c", _WITH_THEIR_SERIALIZER, *arguments)
    assert result.returncode == 0, result.stderr
    assert_equal_constants(tosa.read_constants(tmp_path / "theirs.tosa"), samples())
    assert tosa.read_constants(tmp_path / "capped.tosa")["long"].tolist() == list(range(3000))


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        (np.zeros(2), TypeError, "'w' is float64"),
        (np.zeros(2, np.uint8), TypeError, "'w' is uint8"),
        (np.zeros(2, ml_dtypes.float8_e4m3fnuz), TypeError, "'w' is float8_e4m3fnuz"),
        (np.array([-8], ml_dtypes.int4), ValueError, "INT4 holds -7 to 7"),
        (np.int64([2**47]), ValueError, "INT48 holds"),
        (np.zeros(0, np.int8), ValueError, "at least one element"),
    ],
)
def test_other_constants_are_refused(values, error, message, tmp_path):
    with pytest.raises(error, match=message):
        tosa.write_constants(tmp_path / "c.tosa", {"w": values})


def test_damaged_files_get_a_quick_clear_error(tmp_path):
    path, rng = tmp_path / "c.tosa", np.random.default_rng(0)
    tosa.write_constants(path, samples())
    intact, refused, start = path.read_bytes(), 0, time.process_time()
    tracemalloc.start()
    for trial in range(600):
        data = bytearray(intact[: rng.integers(len(intact))] if trial % 3 == 0 else intact)
        for position in rng.integers(len(intact) // 4, size=trial % 3 * 3) * 4:
            word = rng.choice([0, 2**31 - 1, 2**31, 2**32 - 4, *rng.integers([999, 2**32])])
            struct.pack_into("<I", data, position, word)
        path.write_bytes(data)
        try:
            assert sum(a.size for a in tosa.read_constants(path).values()) <= 4 * len(data)
        except qjax.FileFormatError:
            refused += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert refused > 300
    assert peak < 2**24
    assert time.process_time() - start < 10


def test_a_file_cannot_name_the_same_data_many_times(tmp_path, monkeypatch):
    pack, offsets = block._pack, {}

    def sharing(builder, value):
        if isinstance(value, np.ndarray):
            return offsets.get(value.size) or offsets.setdefault(value.size, pack(builder, value))
        return pack(builder, value)

    monkeypatch.setattr(block, "_pack", sharing)
    tosa.write_constants(tmp_path / "c.tosa", {f"c{i}": np.ones(9999, np.int8) for i in range(9)})
    with pytest.raises(qjax.FileFormatError, match="more data than it holds"):
        tosa.read_constants(tmp_path / "c.tosa")
