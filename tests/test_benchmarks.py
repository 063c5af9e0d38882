"""The benchmark still runs. No test depends on what it measures."""

import sys

from benchmarks.speed import __main__ as speed
from benchmarks.speed import table
from benchmarks.speed.measuring import Result


def test_the_command_prints_a_row(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["speed", "dequantize", "--size", "small", "--mode", "eager"])
    speed.main()
    _, feature, shape, _, eager, *_ = capsys.readouterr().out.splitlines()[-1].split("|")
    assert (feature.strip(), shape.strip()) == ("`dequantize`", "128x128")
    assert "Qwix" in eager


def test_a_loss_is_bold():
    def cell(ours):
        times = {"float": 2e-3, "qjax": ours, "Qwix": 3e-3}
        return table.cell({k: Result(t, None) for k, t in times.items()}, "seconds", table.seconds)

    assert cell(1e-3) == "2.0 ms: 0.50, Qwix 1.50"
    assert cell(4e-3) == "2.0 ms: **2.0**, Qwix 1.50"
