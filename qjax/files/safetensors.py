"""qjax's own format: every constant as a tensor, and the graph as JSON in the metadata."""

import dataclasses
import hashlib
import json
import pathlib
from collections.abc import Mapping
from typing import Any, Literal

import jax
import numpy as np
import pydantic
import safetensors.numpy

from qjax.errors import FileFormatError
from qjax.files import packed, storage
from qjax.integer import ops
from qjax.integer.graph import Graph, Node, Port, Quantization, tensor_shapes
from qjax.integer.grid import Grid
from qjax.integer.model import IntegerModel

VERSION = 2
MAX_GRAPH_BYTES = 2**24
MAX_NESTING = 32
SUPPORT = dict.fromkeys(ops.NAMES, "")
_KEY = "qjax"
_PORTS = pydantic.TypeAdapter(tuple[Port, ...])
_BITS: Any = pydantic.TypeAdapter(Literal[2, 3, 4, 5, 6, 7, 8, 16, 32])
_OPS = {name: pydantic.TypeAdapter(op) for name, op in ops.BY_NAME.items()}


def encode(model: IntegerModel, name: str) -> dict[str, bytes]:
    graph, tensors = model.graph, {k: np.asarray(v, order="C") for k, v in model.constants.items()}
    tensors, savings = storage.shrink(graph, tensors)
    description = savings | {
        "version": VERSION,
        "any_batch": graph.any_batch,
        "inputs": [dataclasses.asdict(port) for port in graph.inputs],
        "outputs": [dataclasses.asdict(port) for port in graph.outputs],
        "input_tree": _encode_tree(model.input_tree),
        "output_tree": _encode_tree(model.output_tree),
        "nodes": [
            {
                "name": node.name,
                "op": ops.NAMES[type(node.op)],
                "inputs": node.inputs,
                "bits": node.bits,
                "attributes": dataclasses.asdict(node.op),
            }
            for node in graph.nodes
        ],
    }
    text = json.dumps(description, separators=(",", ":"))
    if len(text) > MAX_GRAPH_BYTES:
        raise ValueError(f"The graph takes {len(text)} bytes; the limit is {MAX_GRAPH_BYTES}.")
    # One entry, because the library writes several in an order that changes from run to run.
    document = f'{{"sha256":"{_checksum(text, tensors)}","graph":{text}}}'
    return {".safetensors": safetensors.numpy.save(tensors, {_KEY: document})}


def decode(path: pathlib.Path) -> IntegerModel:
    path.open("rb").close()  # Python's own errors name a missing or unreadable file best.
    try:
        with safetensors.safe_open(path, "numpy") as file:
            document = _read_document(file.metadata() or {})
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if (
            _checksum(json.dumps(document["graph"], separators=(",", ":")), tensors)
            != document["sha256"]
        ):
            raise FileFormatError("it is damaged: its contents do not match their checksum.")
        return _build(document["graph"], tensors)
    except FileFormatError:
        raise
    except safetensors.SafetensorError as error:
        raise FileFormatError(f"it is damaged, or no safetensors file ({error}).") from None
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise FileFormatError(f"its graph is damaged ({type(error).__name__}: {error}).") from None


def _read_document(metadata: Mapping[str, str]) -> dict[str, Any]:
    if packed.KEY in metadata:
        raise FileFormatError(
            "it holds packed weights and no code. Give the float model, which may be abstract: "
            "qjax.load(path, model)."
        )
    if _KEY not in metadata:
        raise FileFormatError("it holds no qjax graph. Only files from qjax.export can be loaded.")
    if len(metadata[_KEY]) > MAX_GRAPH_BYTES + 100:
        raise FileFormatError(f"its graph is larger than {MAX_GRAPH_BYTES} bytes.")
    document = json.loads(metadata[_KEY])
    if (version := document["graph"]["version"]) not in range(1, VERSION + 1):
        raise FileFormatError(
            f"it has format version {version!r}, and this release reads up to {VERSION}. "
            "Upgrade qjax."
        )
    return document


def _build(description: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> IntegerModel:
    nodes = tuple(
        Node(
            node["name"],
            _OPS[node["op"]].validate_python(node["attributes"]),
            tuple(node["inputs"]),
            _BITS.validate_python(node.get("bits", 8)),
        )
        for node in description["nodes"]
    )
    inputs, outputs = (_PORTS.validate_python(description[key]) for key in ("inputs", "outputs"))
    graph = Graph(inputs, nodes, outputs, bool(description["any_batch"]))
    arrays: dict[str, dict[str, Any]] = {}
    stored = jax.device_put(storage.unpacked(dict(tensors), description.get("packed", {})))
    stored |= {key: stored[original] for key, original in description.get("same", {}).items()}
    for key, array in stored.items():
        name, _, part = key.rpartition(":")
        arrays.setdefault(name, {})[part] = array
    bits = graph.bits
    grids = {n: Grid(a.pop("scale"), a.pop("zero_point"), bits[n]) for n, a in arrays.items()}
    numbers = Quantization(grids, {name: a for name, a in arrays.items() if a})
    shapes = tensor_shapes(graph, numbers)  # Fails if the ops and constants do not fit together.
    trees = [_decode_tree(description[key]) for key in ("input_tree", "output_tree")]
    if any(shapes[port.name] != port.shape for port in outputs) or (
        [tree.num_leaves for tree in trees] != [len(inputs), len(outputs)]
    ):
        raise FileFormatError("its graph does not have the inputs and outputs that it states.")
    return IntegerModel(numbers, graph, *trees)


def _checksum(graph: str, tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(graph.encode())
    for name, array in sorted(tensors.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.data)
    return digest.hexdigest()


def _encode_tree(tree: Any, depth: int = 0) -> Any:
    """0 for an array. Other containers than list, dict and None are stored as tuples."""
    if depth > MAX_NESTING:
        raise ValueError(f"The model's inputs or outputs are nested more than {MAX_NESTING} deep.")
    if (node := tree.node_data()) is None:
        return 0
    kind, keys = node
    children = [_encode_tree(child, depth + 1) for child in tree.children()]
    if kind is dict and all(isinstance(key, str | int) for key in keys):
        return {"dict": list(zip(keys, children, strict=True))}
    return None if kind is type(None) else {"list" if kind is list else "tuple": children}


def _decode_tree(encoded: Any) -> Any:
    def skeleton(part: Any, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise FileFormatError(f"its inputs or outputs are nested more than {MAX_NESTING} deep.")
        if not isinstance(part, dict):
            return None if part is None else 0
        ((kind, children),) = part.items()
        if kind == "dict":
            return {key: skeleton(child, depth + 1) for key, child in children}
        return {"list": list, "tuple": tuple}[kind](skeleton(c, depth + 1) for c in children)

    return jax.tree.structure(skeleton(encoded, 0))
