"""Exported .onnx files are valid, and exact in ONNX Runtime under its default options."""

import dataclasses
import importlib
import sys

import numpy as np
import pytest
from flax import nnx

import qjax
from qjax.integer import ops
from qjax.runtimes.onnx import open_onnx
from tests.formats import one_op as make
from tests.formats import op_cases as cases
from tests.formats import wide_cases
from tests.models.support import Net, calibrated, normal

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def exported(model, folder):
    qjax.export(model, path := folder / "net.onnx")
    onnx.checker.check_model(path, full_check=True)
    return path


@pytest.fixture(scope="module")
def extreme():
    """All its weights are +-127, so neighbouring products overflow 16 bits."""

    def forward(m, x):
        y = m.conv(x)
        return {"image": x + m.depthwise(y), "rows": m.head(y.reshape(-1, 16))[::-1]}

    def signs(key, shape, dtype):
        return np.sign(normal(*shape))

    options = {"kernel_init": signs, "rngs": nnx.Rngs(0)}
    net = Net(
        forward,
        conv=nnx.Conv(16, 16, (3, 3), **options),
        depthwise=nnx.Conv(16, 16, (3, 3), feature_group_count=16, **options),
        head=nnx.Linear(16, 16, **options),
    )
    return qjax.convert(calibrated(net, np.sign(normal(2, 6, 6, 16))))


def test_every_op(tmp_path, capfd):
    models = cases.corners(), wide_cases.corners()
    for model in models:
        run = open_onnx(exported(model, tmp_path))
        cases.assert_exact(run, model)
        cases.assert_exact(run, model, wide_cases.extremes(model))
    assert capfd.readouterr().err == ""
    assert {type(n.op) for m in models for n in m.graph.nodes} == set(qjax.files.onnx.SUPPORT)


def test_an_index_past_its_embedding_is_an_error(tmp_path):
    model = wide_cases.lookup((1,), 3)
    run = open_onnx(exported(model, tmp_path))
    np.testing.assert_array_equal(run(np.int32([-1]))[0], model.constants["layer:codes"][-1:])
    with pytest.raises(Exception, match="out of data bounds"):
        run(np.int32([make.ROWS]))


def test_float64_rounding(tmp_path):
    model = cases.near_float64_ties()
    cases.assert_exact(open_onnx(exported(model, tmp_path)), model, [cases.every_code()])


def test_large_products_do_not_saturate_at_any_batch_size(extreme, tmp_path):
    run = open_onnx(exported(extreme, tmp_path))
    for batch_size in (1, 5):
        cases.assert_exact(run, extreme.with_batch_size(batch_size))


def test_the_optimized_graph_has_no_kernel_that_saturates_without_vnni(extreme, tmp_path):
    """A CPU with VNNI gets uint8 by int8 right, so there only the types can show the fault."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "run.onnx"), 3
    onnxruntime.InferenceSession(exported(extreme, tmp_path), options, ["CPUExecutionProvider"])
    graph = onnx.load(tmp_path / "run.onnx").graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    products = [n for n in graph.node if any(s in n.op_type for s in ("Conv", "MatMul", "Gemm"))]
    assert len(products) == 3
    for node in products:
        used = {types.get(name) for name in node.input}
        assert onnx.TensorProto.UINT8 in used
        assert onnx.TensorProto.INT8 not in used


def test_the_file_states_its_opset_ports_and_grids(extreme, tmp_path):
    file = onnx.load(exported(extreme, tmp_path))
    assert [(opset.domain, opset.version) for opset in file.opset_import] == [("", 21)]
    shapes = {
        port.name: [d.dim_param or d.dim_value or None for d in port.type.tensor_type.shape.dim]
        for port in (*file.graph.input, *file.graph.output)
    }
    image = ["batch", 6, 6, 16]
    assert shapes == {"input_0": image, "output_image": image, "output_rows": [None, 16]}
    stated = {entry.key: entry.value for entry in file.metadata_props}
    for name, grid in zip(shapes, (*extreme.input_grids, *extreme.output_grids), strict=True):
        assert (float(stated[f"{name}.scale"]), int(stated[f"{name}.zero_point"])) == (*grid,)


def test_names_of_any_characters(tmp_path):
    model = cases.oddly_named()
    path = exported(model, tmp_path)
    assert [port.name for port in onnx.load(path).graph.output] == model.output_names
    cases.assert_exact(open_onnx(path), model)


def test_constants_beyond_the_format_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("qjax.files.onnx.builder.MAX_BYTES", 100)
    with pytest.raises(ValueError, match="'layer' pass the 2 GiB"):
        exported(make.conv((1, 5, 5, 4), (3, 3)), tmp_path)


@pytest.mark.parametrize("suffix", [".onnx", ".c", ".tflite", ".tosa"])
def test_an_unknown_op_is_named(suffix, tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Flip(ops.Op):
        def integer(self, site, *codes):
            return codes[0][::-1]

    with pytest.raises(qjax.UnsupportedOpError, match=r"'mirror' .*is a Flip"):
        qjax.export(make.one_op(Flip(), (4,), name="mirror"), tmp_path / f"net{suffix}")


def test_a_missing_package_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "qjax.files.onnx", raising=False)
    with pytest.raises(ModuleNotFoundError, match="`onnx` extra"):
        importlib.import_module("qjax.files.onnx")
