"""Exported C is strict C99, free of undefined behaviour, and exact."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import qjax
from qjax.files import c
from qjax.files.c import arena
from qjax.files.c.program import Program
from qjax.integer import ops
from qjax.integer.graph import Graph, Node, Port
from qjax.runtimes.c import open_c, read_header
from tests.formats import one_op as make
from tests.formats import op_cases as cases
from tests.formats import wide_cases

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler is installed as cc")

STRICT = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow", "-Werror"]
SANITIZED = [*STRICT, "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# Its exit status is the self-test's verdict. Then it runs the arena that it reads, at an odd
# address.
MAIN = """
#include <stdio.h>
#include "net.h"
static int8_t memory[1 + NET_ARENA_BYTES];
int main(void) {
  int8_t *arena = memory + 1;
  if (net_self_test(arena)) return 3;
  if (fread(arena, 1, NET_ARENA_BYTES, stdin) != NET_ARENA_BYTES) return 4;
  net_run(arena);
  return fwrite(arena, 1, NET_ARENA_BYTES, stdout) != NET_ARENA_BYTES;
}
"""


def command(folder, *words, **options):
    done = subprocess.run(words, cwd=folder, capture_output=True, **options)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    return done.stdout


def sanitized(model, folder):
    qjax.export(model, folder / "net.c")
    (folder / "main.c").write_text(MAIN)
    command(folder, "cc", *SANITIZED, "main.c", "net.c", "-o", "main")
    header = read_header(folder / "net.h")

    def run(*codes):
        memory = np.random.default_rng(9).integers(-128, 128, header.arena_bytes, np.int8)
        for port, x in zip(header.inputs, codes, strict=True):
            port.view(memory)[...] = x
        memory = np.frombuffer(command(folder, "./main", input=memory.tobytes()), np.int8)
        return [port.view(memory) for port in header.outputs]

    return run


def test_every_op_under_the_sanitizers(tmp_path):
    model = cases.corners()
    cases.assert_exact(sanitized(model, tmp_path), model)
    cases.assert_exact(open_c(tmp_path / "net.c", [*STRICT, "-O2"]), model)


def test_every_wide_op_under_the_sanitizers(tmp_path):
    model = wide_cases.corners()
    for run in (sanitized(model, tmp_path), open_c(tmp_path / "net.c", [*STRICT, "-O2"])):
        cases.assert_exact(run, model)
        cases.assert_exact(run, model, wide_cases.extremes(model))


def test_an_index_without_a_row_gets_the_nearest(tmp_path):
    model = wide_cases.lookup((4,), 3)
    (rows,) = sanitized(model, tmp_path)(np.int32([-(2**31), -1, make.ROWS, 2**31 - 1]))
    np.testing.assert_array_equal(rows, model.constants["layer:codes"][[0, 0, -1, -1]])
    assert f"#define NET_INPUT_0_ROWS {make.ROWS}\n" in (tmp_path / "net.h").read_text()


def test_equal_constants_are_stored_once(tmp_path):
    qjax.export(
        cases.side_by_side(dict.fromkeys("ab", make.table(np.arange(-128, 128)))),
        tmp_path / "net.c",
    )
    assert (tmp_path / "net.c").read_text().count("static const int8_t entries") == 1


@pytest.mark.parametrize(
    ("name", "tflite_micro_tensors"), [*zip(cases.MLPERF, (768, 16_000, 49_152), strict=True)]
)
def test_mlperf_models(name, tflite_micro_tensors, tmp_path):
    model = cases.mlperf(name)
    cases.assert_exact(sanitized(model, tmp_path), model)
    assert read_header(tmp_path / "net.h").arena_bytes <= 4 * tflite_micro_tensors


def test_float64_rounding_is_exact_in_integers(tmp_path):
    model = cases.near_float64_ties()
    cases.assert_exact(sanitized(model, tmp_path), model, [cases.every_code()])


@pytest.mark.parametrize("corners", [cases.corners, wide_cases.corners])
def test_it_needs_no_library_and_no_writable_memory_and_holds_no_floats(corners, tmp_path):
    qjax.export(corners(), tmp_path / "net.c")
    command(
        tmp_path, "cc", *STRICT, "-ffreestanding", "-fno-stack-protector", "-fno-pic", "-c", "net.c"
    )
    symbols = [line.split()[-2:] for line in command(tmp_path, "nm", "net.o").decode().splitlines()]
    assert {kind for kind, _ in symbols} == {"T", "t", "r"}  # Code and read-only data.
    assert {name for kind, name in symbols if kind == "T"} == {"net_run", "net_self_test"}
    code = re.sub(r"/\*.*?\*/", "", (tmp_path / "net.c").read_text(), flags=re.S)
    assert not re.search(r"\b(float|double)\b|\d\.\d", code)


def test_each_kernel_compiles_with_only_the_parts_that_it_names(tmp_path):
    used = set()
    for model in (cases.corners(), wide_cases.corners()):
        qjax.export(model, tmp_path / "net.c")
        used.update(re.findall(r"^  (\w+)\(&", (tmp_path / "net.c").read_text(), re.M))
    for kernel in used:
        program = Program()
        program.call(kernel)
        source = f"#include <stdint.h>\n{program.kernels()}void use(void) {{ (void){kernel}; }}\n"
        command(tmp_path, "cc", *STRICT, "-fsyntax-only", "-xc", "-", input=source.encode())
    assert len(used) > 30


def test_the_self_test_notices_a_changed_weight(tmp_path):
    sanitized(make.conv((1, 8, 8, 3), (3, 3)), tmp_path)
    source = tmp_path / "net.c"
    flipped = re.sub(r"(weights_1\[\d+\] = \{\s+)(-?\d+)", r"\1-(\2)", source.read_text())
    source.write_text(flipped)
    command(tmp_path, "cc", "main.c", "net.c", "-o", "main")
    assert subprocess.run(tmp_path / "main", input=b"").returncode == 3


def test_names_stay_text_and_models_link_together(tmp_path):
    model, sources, calls = cases.oddly_named(), [], []
    for stem in ("int", "3d-net", "-o", "\u6a21\u578b", "\u7f51\u7edc", 'a"*??=\\\nb', "conv"):
        qjax.export(model, path := tmp_path / f"{stem}.c")
        prefix = read_header(path.with_suffix(".h")).prefix
        sources += [path.with_suffix(".h").read_text("ascii"), path.read_text("ascii")]
        calls.append(f"{{ int8_t m[{prefix.upper()}_ARENA_BYTES]; n += {prefix}_self_test(m); }}")
    main = "".join(sources[::2]) + f"int main(void) {{ int n = 0; {' '.join(calls)} return n; }}\n"
    for position, source in enumerate([main, *sources[1::2]]):
        (tmp_path / f"part{position}.c").write_text(source)
    command(tmp_path, "cc", *STRICT, *sorted(tmp_path.glob("part*.c")), "-o", "main")
    command(tmp_path, "./main")
    cases.assert_exact(open_c(tmp_path / "-o.c"), model)


def test_the_header_states_each_port(tmp_path):
    grids = [make.grid(1 / 3, -128), make.grid(1e-20, 5)]
    qjax.export(make.table(np.arange(-128, 128), (2, 9), grids), tmp_path / "net.c")
    checks = f"""NET_INPUT_0_SCALE == 1.0f / 3 && 1-NET_INPUT_0_ZERO_POINT == 129
        && NET_OUTPUT_0_SCALE == {float(grids[1].scale).hex()} && NET_OUTPUT_0_ZERO_POINT == 5
        && NET_OUTPUT_0_BYTES == 18 && (int[])NET_OUTPUT_0_SHAPE[1] == 9 && NET_ARENA_BYTES == 18"""
    (tmp_path / "main.c").write_text(
        f'#include "net.h"\nint main(void) {{ return !({checks}); }}\n'
    )
    command(tmp_path, "cc", *STRICT, "main.c", "-o", "main")
    command(tmp_path, "./main")


def test_a_long_chain_needs_room_for_two_tensors():
    nodes = [Node(str(i + 1), ops.Transpose((1, 0)), (str(i),)) for i in range(20_000)]
    graph = Graph(
        (Port("0", (5, 5), "float32"),), tuple(nodes), (Port("20000", (5, 5), "float32"),)
    )
    assert arena.plan(graph, dict.fromkeys(graph.tensor_names, (5, 5))).size == 50


def test_an_arena_beyond_32_bit_indices_is_refused(tmp_path):
    with pytest.raises(ValueError, match="smaller batch_size"):
        qjax.export(make.table(np.zeros(256), (2**16, 2**15)), tmp_path / "net.c")
    assert not list(tmp_path.iterdir())


def test_the_runtime_refuses_other_shapes_and_other_files(tmp_path):
    qjax.export(make.table(np.zeros(256), (2, 3)), tmp_path / "net.c")
    with pytest.raises(ValueError, match=r"shape \[\(2, 3\)\]"):
        open_c(tmp_path / "net.c")(np.zeros((1, 3), np.int8))
    (tmp_path / "net.h").write_text("int main(void);")
    with pytest.raises(qjax.FileFormatError, match="not a header"):
        open_c(tmp_path / "net.c")


def test_every_op_that_it_lists_is_tested():
    nodes = cases.corners().graph.nodes + wide_cases.corners().graph.nodes
    assert {type(node.op) for node in nodes} == set(c.SUPPORT)
