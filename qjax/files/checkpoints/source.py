"""A float checkpoint: one safetensors file, its shards, a folder, or a name on the Hub."""

import json
import pathlib
import re
from typing import Any

import numpy as np

from qjax.errors import FileFormatError
from qjax.files import naming, packed
from qjax.files.streaming import Reader

MAX_JSON_BYTES = 2**27
WEIGHTS, INDEX, CONFIG = "model.safetensors", "model.safetensors.index.json", "config.json"
# Configurations, tokenizers and licences, which a quantized copy needs as they are.
COMPANIONS = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "LICENSE*", "NOTICE*")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SHARD = re.compile(r".*-\d+-of-\d+")


class Checkpoint:
    """Attributes:
    paths: the files that hold its tensors.
    shapes, dtypes: of the tensors, by name.
    config: Transformers' configuration, if there is one beside them.
    """

    def __init__(self, source: str) -> None:
        path = _located(source)
        self.folder = path if path.is_dir() else path.parent
        self.paths, listed = _files(path)
        self.config = _json(self.folder / CONFIG) if (self.folder / CONFIG).is_file() else {}
        self._readers: dict[str, Reader] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, np.dtype] = {}
        for file in self.paths:
            with naming(file):
                self._add(Reader(file))
        if missing := listed - self._readers.keys():
            raise FileFormatError(f"The index of {source} lists {min(missing)!r}; no shard has it.")

    def read(self, name: str) -> np.ndarray:
        return self._readers[name][name]

    def read_finite(self, name: str) -> np.ndarray:
        if not np.isfinite(x := self.read(name)).all():
            raise ValueError(f"{name!r} holds NaN or infinity, which have no codes.")
        return x.astype(np.float32) if x.dtype == np.float64 else x

    def _add(self, reader: Reader) -> None:
        if self.config.get("quantization_config") or {"qjax", packed.KEY} & reader.metadata.keys():
            raise FileFormatError("it is quantized already.")
        for name in reader:
            if other := self._readers.get(name):
                raise FileFormatError(f"{name!r} is also in {other.path.name}. Name one file.")
            self._readers[name] = reader
            self.shapes[name], self.dtypes[name] = reader.describe(name)


def _located(source: str) -> pathlib.Path:
    path = pathlib.Path(source)
    if path.exists():
        return path
    if path.suffix.lower() in (".safetensors", ".json") or not _HUB_NAME.fullmatch(source):
        raise FileNotFoundError(f"There is no file or folder {source}.")
    try:
        import huggingface_hub
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            f"There is no file or folder {source}. To fetch it from the Hugging Face Hub: "
            "pip install huggingface-hub"
        ) from None
    try:
        patterns = ["*.safetensors", *COMPANIONS]
        skipped = ["*/*", "consolidated*"]  # Copies of the weights for other programs.
        folder = huggingface_hub.snapshot_download(
            source, allow_patterns=patterns, ignore_patterns=skipped
        )
    except Exception as error:  # Its errors share no base with those of its HTTP client.
        raise OSError(f"{source} is no file or folder, and the Hub answered: {error}") from None
    return pathlib.Path(folder)


def _files(path: pathlib.Path) -> tuple[list[pathlib.Path], set[str]]:
    """The files, and the tensors that their index lists."""
    if path.is_dir():
        named = {file.name.lower(): file for file in sorted(path.iterdir())}
        indexes = [file for name, file in named.items() if name.endswith(".safetensors.index.json")]
        main = named.get(WEIGHTS) or named.get(INDEX) or (indexes[0] if len(indexes) == 1 else None)
        if main:
            return _files(main)
        if files := [file for name, file in named.items() if name.endswith(".safetensors")]:
            _check_shards(files)
            return files, set()
        raise FileNotFoundError(f"The folder {path} holds no .safetensors file.")
    if path.suffix.lower() != ".json":
        _check_shards([path])
        return [path], set()
    shards = _json(path).get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(name, str) and pathlib.Path(name).name == name for name in shards.values()
    ):
        raise FileFormatError(f"{path} has no weight_map from tensors to the files beside it.")
    return [path.with_name(name) for name in sorted({*shards.values()})], set(shards)


def _check_shards(files: list[pathlib.Path]) -> None:
    shards = sum(bool(_SHARD.fullmatch(file.stem)) for file in files)
    for file in files:
        if _SHARD.fullmatch(file.stem) and (count := int(file.stem.split("-")[-1])) > shards:
            raise FileNotFoundError(
                f"{file.name} is one of {count} shards. Name the folder that holds them all."
            )


def _json(path: pathlib.Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise FileFormatError(f"{path} is larger than {MAX_JSON_BYTES} bytes.")
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FileFormatError(f"{path} is no valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise FileFormatError(f"{path} holds no JSON object.")
    return document
