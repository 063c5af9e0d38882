"""Layer names, from the paths of the parameters that a layer uses."""

from collections.abc import Iterable

# A parameter with one of these names is known by the path of its module.
_USUAL_LEAVES = ("kernel", "weight", "scale", "bias", "mean", "var", "embedding")


def layer_name(leaf_paths: Iterable[str]) -> str | None:
    if (path := min(leaf_paths, default=None)) is None:
        return None
    module, _, leaf = path.rpartition("/")
    return module if module and leaf in _USUAL_LEAVES else path
