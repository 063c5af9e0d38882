"""Exported StableHLO parses, and XLA runs the text with the model's bits."""

import jax
import numpy as np
import pytest
from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context

import qjax
from qjax.files.mlir import PLATFORMS
from qjax.runtimes.mlir import open_mlir
from tests.formats import one_op as make
from tests.formats import op_cases as cases


def exported(model, path):
    qjax.export(model, path)
    return path


def test_every_op(tmp_path):
    model = cases.corners()
    cases.assert_exact(open_mlir(exported(model, tmp_path / "net.mlir")), model)


def test_float64_rounding_survives_constant_folding(tmp_path):
    model = cases.near_float64_ties()
    run = open_mlir(exported(model, tmp_path / "net.mlir"))
    cases.assert_exact(run, model, [cases.every_code()])


@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_branch_of_each_platform_gives_the_same_bits_on_the_cpu(platform, tmp_path):
    model = cases.side_by_side(
        {"cudnn": make.conv((2, 6, 6, 8), (3, 3), 8), "patches": make.conv((2, 6, 6, 9), (3, 3), 5)}
    )
    path = exported(model, tmp_path / "net.mlir")
    assert "stablehlo.case" in path.read_text()
    cases.assert_exact(open_mlir(path, PLATFORMS.index(platform)), model)


def test_names_and_grids_are_stated_as_text_and_no_paths_are(tmp_path):
    model, stem = cases.oddly_named(), '3 "} @main\\\n'
    path = exported(model, tmp_path / f"{stem}.mlir")
    with make_ir_context():
        module = ir.Module.parse(path.read_text())
        assert module.operation.attributes["sym_name"].value == stem
        main = ir.SymbolTable(module.operation)["main"].attributes
        ports = [*list(main["arg_attrs"])[1:], *main["res_attrs"]]
        stated = [
            [port[f"qjax.{k}"].value for k in ("name", "scale", "zero_point")] for port in ports
        ]
    assert stated == [[name, 0.5, 3] for name in (*model.input_names, *model.output_names)]
    assert ".py" not in path.read_text()
    cases.assert_exact(open_mlir(path), model)


def test_a_model_on_several_devices_gives_a_file_for_one(tmp_path):
    model = make.conv((2, 6, 6, 8), (3, 3))
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "data")
    spread = jax.device_put(model, jax.NamedSharding(mesh, jax.P()))
    cases.assert_exact(open_mlir(exported(spread, tmp_path / "net.mlir")), model)
