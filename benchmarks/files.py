"""How long each format takes to write and to load, for a small model and for a huge one.

python -m benchmarks.files
"""

import pathlib
import tempfile

import jax
from flax import nnx

import qjax
from benchmarks.integer import images
from benchmarks.timing import seconds_per_call
from examples.demo import ResidualCnn
from qjax import files


def converted(model: nnx.Module, x: jax.Array) -> qjax.IntegerModel:
    wrapped = qjax.wrap(model, "int8", x)
    qjax.calibrate(wrapped, [x], progress=False)
    return qjax.convert(wrapped)


def time_formats(model: qjax.IntegerModel, folder: pathlib.Path) -> None:
    weights = sum(array.size for key, array in model.constants.items() if key.endswith(":weights"))
    print(f"{weights:,} weights")
    for suffix in files.WRITABLE:
        files.format_module(suffix)  # Its imports are not timed.
        time_format(model, folder / f"model{suffix}")


def time_format(model: qjax.IntegerModel, path: pathlib.Path) -> None:
    jax.clear_caches()
    line = f"  {path.suffix:14}export {seconds_per_call(lambda: qjax.export(model, path)):6.2f} s"
    line += f"  {path.stat().st_size / 1e6:8.2f} MB"
    if path.suffix in files.READABLE:
        jax.clear_caches()
        line += f"  load {seconds_per_call(lambda: qjax.load(path)):6.2f} s"
    print(line, flush=True)
    path.unlink()


def main() -> None:
    rngs = nnx.Rngs(0)
    huge = nnx.Sequential(*(nnx.Linear(4096, 4096, rngs=rngs) for _ in range(6)))
    with tempfile.TemporaryDirectory() as folder:
        for model, x in ((ResidualCnn(28, rngs), images(1, 28, 28, 1)), (huge, images(1, 4096))):
            time_formats(converted(model, x), pathlib.Path(folder))


if __name__ == "__main__":
    main()
