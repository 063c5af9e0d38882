"""The outside programs that run exported files. Each is imported only when it is used."""

from qjax.runtimes import c, litert, mlir, onnx, tosa
from qjax.runtimes.base import Runtime

ALL: tuple[Runtime, ...] = (
    *litert.RUNTIMES,
    *tosa.RUNTIMES,
    *onnx.RUNTIMES,
    *c.RUNTIMES,
    *mlir.RUNTIMES,
)


def installed(suffix: str | None = None) -> list[Runtime]:
    return [r for r in ALL if suffix in (None, r.suffix) and r.is_installed()]
