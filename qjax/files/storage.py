"""Making the tensors of a .safetensors file smaller, and undoing that."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from qjax.files.sharing import fingerprint
from qjax.integer import ops
from qjax.integer.graph import Graph

Tensors = dict[str, np.ndarray]
_SHARED_FROM_BYTES = 256


def shrink(graph: Graph, tensors: Tensors) -> tuple[Tensors, dict[str, Any]]:
    """The tensors to store, and what reading needs to know of them.

    Weights of under 8 bits take just that many each, lowest bit first. The steps of a scan and of
    each norm repeat the weights and tables of int16 ops, which are stored once.
    """
    tensors, packed, same = dict(tensors), {}, {}
    first: dict[Any, str] = {}
    for node in graph.nodes:
        key, bits = f"{node.name}:weights", 8
        if isinstance(node.op, ops.Weighted):
            bits = node.op.top_code.bit_length() + 1
        elif isinstance(node.op, ops.Lookup):
            key, bits = f"{node.name}:codes", node.bits
        elif isinstance(node.op, ops.Table16):
            key = f"{node.name}:entries"
        if (array := tensors.get(key)) is None:
            continue
        is_shared = node.bits == 16 and array.nbytes >= _SHARED_FROM_BYTES
        if is_shared and (original := first.setdefault(fingerprint(array), key)) != key:
            same[key] = original
            del tensors[key]
        elif bits < 8:
            spread = np.unpackbits(array.view(np.uint8).reshape(-1, 1), 1, bits, "little")
            tensors[key], packed[key] = np.packbits(spread, bitorder="little"), [bits, array.shape]
    return tensors, {"packed": packed, "same": same}


def unpacked(tensors: Tensors, packed: Mapping[str, Any]) -> Tensors:
    tensors = dict(tensors)
    for key, (bits, shape) in packed.items():
        count = math.prod(shape) * bits
        if not 2 <= bits < 8 or tensors[key].shape != (-(-count // 8),):
            raise ValueError(f"{key!r} does not hold {shape} values of {bits} bits")
        spread = np.unpackbits(tensors[key], count=count, bitorder="little").reshape(-1, bits)
        raised = np.packbits(spread, 1, "little") << (8 - bits)
        tensors[key] = (raised.view(np.int8) >> (8 - bits)).reshape(shape)
    return tensors
