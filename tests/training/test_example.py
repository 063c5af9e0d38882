"""The example that trains a language model in 8 bits, made small."""

import pathlib

import pytest

from examples import train_8bit


def test_8_bit_runs_end_within_a_percent_of_float(tmp_path):
    text, plot = pathlib.Path(__file__).parents[2] / "LICENSE", tmp_path / "losses.png"
    options = "--steps 60 --layers 1 --width 64 --runs fp8-delayed int8-training"
    losses = train_8bit.main([str(text), "--plot", str(plot), *options.split()])
    in_float = losses.pop("float")
    assert in_float[60] < 0.9 * in_float[10]
    for curve in losses.values():
        assert in_float[60] != curve[60] == pytest.approx(in_float[60], rel=0.01)
    assert plot.read_bytes().startswith(b"\x89PNG")
