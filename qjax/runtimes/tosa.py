"""TOSA's reference model. Its package pins versions that JAX cannot use, so it runs apart."""

import atexit
import contextlib
import os
import pathlib
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Sequence

import numpy as np

from qjax.runtimes import tosa_worker
from qjax.runtimes.base import Run, Runtime

VARIABLE = "QJAX_TOSA_TOOLS"
_HOW_TO_INSTALL = (
    f"python -m venv tosa-env && tosa-env/bin/pip install tosa-tools, then set {VARIABLE} to the "
    "folder tosa-env"
)


def programs() -> pathlib.Path | None:
    """The folder with tosa-tools' programs and its Python."""
    environment = os.environ.get(VARIABLE)
    folder = os.path.join(environment, "bin") if environment else None
    program = shutil.which("tosa_reference_model", path=folder)
    if program is None:
        return None
    found = pathlib.Path(program).resolve().parent
    return found if (found / "python").exists() else None


class _Worker:
    """One process serves every file, since it takes longer to start than most models to run."""

    def __init__(self) -> None:
        self._lock, self._resources = threading.Lock(), contextlib.ExitStack()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)

    def run(self, path: pathlib.Path, request: Sequence[np.ndarray]) -> list[np.ndarray]:
        with self._lock:
            process = self._process or self._start()
            assert process.stdin is not None
            assert process.stdout is not None
            self._log.truncate(0)
            try:
                with contextlib.suppress(BrokenPipeError):
                    tosa_worker.send(process.stdin, request)
                crash: list[np.ndarray] = [np.array("it crashed")]
                complaint, *outputs = tosa_worker.receive(process.stdout) or crash
                if str(complaint):
                    raise RuntimeError(
                        f"The TOSA reference model could not run {path}: {complaint}.{self._said()}"
                    )
            except BaseException:  # After an interrupt, the next call would get this one's reply.
                self._stop()
                raise
            return outputs

    def _start(self) -> "subprocess.Popen[bytes]":
        folder = programs()
        if folder is None:
            raise FileNotFoundError(f"tosa-tools was not found. Run {_HOW_TO_INSTALL}.")
        self._log = self._resources.enter_context(tempfile.TemporaryFile("a+b", 0))  # noqa: SIM115
        command = [str(folder / "python"), "-I", tosa_worker.__file__]
        self._process = self._resources.enter_context(
            subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log
            )
        )
        self._resources.callback(self._process.kill)
        return self._process

    def _stop(self) -> None:
        self._process = None
        with contextlib.suppress(BrokenPipeError):
            self._resources.close()

    def _said(self) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        # It warns of every file that its own serializer did not write.
        return "".join(f"\n{line}" for line in lines[-8:] if "backward compatible" not in line)


_WORKER = _Worker()


def _open(path: pathlib.Path) -> Run:
    contents = np.fromfile(path, np.uint8)

    def run(*codes: np.ndarray) -> list[np.ndarray]:
        return _WORKER.run(path, [contents, *(np.asarray(x, order="C") for x in codes)])

    return run


RUNTIMES = (
    Runtime("TOSA reference", ".tosa", lambda: programs() is not None, _open, _HOW_TO_INSTALL),
)
