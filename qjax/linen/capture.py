"""A Linen model as a pure function of a flat list of arrays."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from flax import linen as nn
from flax import traverse_util
from flax.core import FrozenDict

from qjax.serving.weight import is_packed
from qjax.wrapping.arguments import Signature
from qjax.wrapping.settings import contents, snapshot
from qjax.wrapping.subject import Changes, Leaf, Path

COLLECTION = "qjax"
RECORDS = ("cache", "intermediates")  # The collections that record inputs.


def fields_of(module: nn.Module) -> list[Any]:
    return [getattr(module, f.name) for f in dataclasses.fields(module) if f.name != "parent"]


contents.register(nn.Module, fields_of)
contents.register(FrozenDict, contents.dispatch(dict))


@dataclasses.dataclass(frozen=True)
class Capture:
    """Everything but the arrays of `module.apply(variables, rngs=..., mutable=...)`."""

    module: nn.Module = dataclasses.field(hash=False)
    eval_module: nn.Module = dataclasses.field(hash=False)
    settings: list[Any] = dataclasses.field(hash=False)  # A snapshot of both.
    paths: tuple[tuple[str, ...], ...]
    tree: Any  # Of the list of variables, and the dict of random streams.
    mutable: Any = dataclasses.field(hash=False)

    def leaves(self) -> list[Leaf]:
        variables, _ = self.tree.unflatten([0] * self.tree.num_leaves)
        return [
            Leaf(
                Path(path),
                path[0] == "params",
                path[0] not in RECORDS and path[:2] != ("params", COLLECTION),
                path[-1] if path[:2] == ("params", COLLECTION) else None,
            )
            for path, variable in zip(self.paths, variables, strict=True)
            for _ in jax.tree.leaves(variable)
        ]

    def call(
        self,
        method: str,
        signature: Signature,
        state: Sequence[Any],
        inputs: Sequence[Any],
        *,
        as_shipped: bool = False,
    ) -> tuple[Any, Changes]:
        values, rngs = self.tree.unflatten(state[: self.tree.num_leaves])
        before = dict(zip(self.paths, values, strict=True))
        keys = (
            map(jax.random.key, itertools.count())
            if as_shipped
            else iter(state[self.tree.num_leaves :])
        )
        arguments = signature.fill(inputs, keys, iter(()))
        output, after = (self.eval_module if as_shipped else self.module).apply(
            traverse_util.unflatten_dict(before),
            *arguments.args,
            method=method,
            # Linen serves every stream that is missing from the one named "params".
            rngs={"params": jax.random.key(0)} if as_shipped else rngs,
            mutable=nn.DenyList("params") if as_shipped else self.mutable or [],
            **arguments.kwargs,
        )
        return output, [
            (Path(path), new)
            for path, new in traverse_util.flatten_dict(after).items()
            if [*map(id, jax.tree.leaves(new))] != [*map(id, jax.tree.leaves(before.get(path)))]
        ]


def capture(
    modules: tuple[nn.Module, nn.Module],
    variables: Mapping[str, Any],
    rngs: Mapping[str, Any],
    mutable: Any,
) -> tuple[Capture, list[jax.Array]]:
    flat = traverse_util.flatten_dict({k: v for k, v in variables.items() if k != COLLECTION})
    paths = tuple(sorted(flat))
    leaves, tree = jax.tree.flatten(([flat[path] for path in paths], dict(rngs)), is_packed)
    return Capture(*modules, snapshot(modules), paths, tree, mutable), leaves
