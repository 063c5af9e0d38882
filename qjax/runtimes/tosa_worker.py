"""The script that runs TOSA's reference model, in an environment that has no JAX and no qjax."""

import io
import os
import sys
from collections.abc import Sequence
from typing import IO

import numpy as np


def send(pipe: IO[bytes], arrays: Sequence[np.ndarray]) -> None:
    message = io.BytesIO()
    for array in arrays:
        np.save(message, array, allow_pickle=False)
    pipe.write(message.tell().to_bytes(8, "little") + message.getvalue())
    pipe.flush()


def receive(pipe: IO[bytes]) -> list[np.ndarray]:
    """No arrays if the other side has gone."""
    size = int.from_bytes(pipe.read(8), "little")
    message, arrays = io.BytesIO(pipe.read(size)), []
    while message.tell() < size:
        arrays.append(np.load(message, allow_pickle=False))
    return arrays


def serve() -> None:
    """A request is a file's bytes and its inputs. The reply is a complaint or "", and outputs."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the model prints must not end up among the replies.
    from tosa_tools import tosa_reference_model as model  # type: ignore[import-not-found]

    while request := receive(sys.stdin.buffer):
        try:
            outputs, status = model.run(request[0].tobytes(), request[1:], tosa_level="EIGHTK")
            complaint = "" if status == model.GraphStatus.TOSA_VALID else status.name
        except (ValueError, RuntimeError) as error:
            outputs, complaint = [], repr(error)
        send(replies, [np.array(complaint), *outputs])


if __name__ == "__main__":
    serve()
