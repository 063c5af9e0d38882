"""Truncated, corrupt, cyclic and absurd files get a clear error, within a cap on memory."""

import pathlib
import resource
import subprocess
import sys

import numpy as np
import pytest

import qjax
from qjax.files.tflite import parsing
from tests.formats.test_tflite_import import SHAPE, arithmetic, layers, moves, tables
from tests.formats.tflite_files import Network

EXTREMES = [b"\xff\xff\xff\x7f", b"\xff\xff\xff\xff", b"\0\0\0\0", b"\0\0\0\x80", b"\0\0\0\x01"]


def fuzz(folder, rounds):
    """Prints how many files were refused. Any other error, or a use of 1 GiB more, ends it."""
    rng, refused, originals = np.random.default_rng(0), 0, []
    for operators in (layers, arithmetic, tables, moves):
        network = Network(SHAPE)
        path = network.save(folder / "fuzzed.tflite", *operators(network))
        originals.append(path.read_bytes())
        qjax.load(path)
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**30,) * 2)
    for index in range(rounds):
        data = bytearray(originals[index % 4])
        position = int(rng.integers(len(data) // 4)) * 4
        if index % 10 == 0:
            del data[position:]
        elif index % 3:
            data[position : position + 4] = EXTREMES[rng.integers(len(EXTREMES))]
        else:
            data[position + rng.integers(4)] = rng.integers(256)
        path.write_bytes(data)
        for read in (qjax.load, qjax.read_constants):
            try:
                read(path)
            except (qjax.FileFormatError, qjax.UnsupportedOpError):
                refused += 1
    print(refused)


@pytest.mark.skipif(sys.platform != "linux", reason="reads its memory use from /proc")
def test_fuzzed_tflite_files(tmp_path):
    script = f"import pathlib, {__name__} as m; m.fuzz(pathlib.Path({str(tmp_path)!r}), 500)"
    root = pathlib.Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert int(done.stdout) > 250


def cyclic(n):
    a, b = n.tensor((1, 4)), n.tensor((1, 4))
    n.op("ADD", [n.input, b], a, "Add")
    return n.op("RELU", [a], b)


def written_twice(n):
    return n.op("RELU", [n.input], n.input)


def enormous(n):
    return n.op("RELU", [n.input], n.tensor((2**20, 2**20)))


def enormous_padding(n):
    return n.op("PAD", [n.input, [[0, 2**30], [0, 2**30]]], n.like(n.input, (1, 4)))


def one_buffer_many_times(n):
    first = n.constant((2**16,), None)
    for _ in range(500):
        n.writer._tensors.append(n.writer._tensors[first])
    return n.op("RELU", [n.input], n.tensor((1, 4)))


@pytest.mark.parametrize(
    ("build", "read", "message"),
    [
        (cyclic, qjax.load, "in a cycle"),
        (written_twice, qjax.load, "written twice"),
        (enormous, qjax.load, "more than 2147483648 elements"),
        (enormous_padding, qjax.load, "too large"),
        (one_buffer_many_times, qjax.read_constants, "64 times its own size"),
    ],
)
def test_absurd_graphs(build, read, message, tmp_path):
    network = Network((1, 4))
    with pytest.raises(qjax.FileFormatError, match=message):
        read(network.save(tmp_path / "absurd.tflite", build(network)))


def test_too_many_tensors(tmp_path, monkeypatch):
    network = Network(SHAPE)
    monkeypatch.setattr(parsing, "MAX_ENTRIES", 10)
    with pytest.raises(qjax.FileFormatError, match="the limit is 10"):
        qjax.load(network.save(tmp_path / "many.tflite", *moves(network)))


@pytest.mark.parametrize("contents", [b"", b"<html>Not found</html>"])
def test_another_kind_of_file(contents, tmp_path):
    (tmp_path / "page.tflite").write_bytes(contents)
    with pytest.raises(qjax.FileFormatError, match=r"page\.tflite: it is no \.tflite file"):
        qjax.load(tmp_path / "page.tflite")
