"""A converted Linen model under a recipe for XLA."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from flax import linen as nn
from flax import traverse_util
from flax.core.scope import in_filter

from qjax.linen.capture import RECORDS
from qjax.linen.wrapped import as_class, prepare, prepare_freely, quantizer_state, setup_of
from qjax.recipe import Recipe
from qjax.wrapping import serving
from qjax.wrapping.arguments import Arguments
from qjax.wrapping.engines import Ranges


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ConvertedModule:
    """A module with its variables, of which the quantized ones are packed. It is a pytree."""

    variables: dict[str, Any]
    ranges: Ranges
    module: nn.Module = dataclasses.field(metadata={"static": True})

    @property
    def recipe(self) -> Recipe:
        return setup_of(self.module).recipe

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """`apply`, with no further variables."""
        return self.apply({}, *args, **kwargs)

    def apply(
        self,
        variables: Mapping[str, Any],
        *args: Any,
        rngs: Any = None,
        method: Any = "__call__",
        mutable: Any = False,
        **kwargs: Any,
    ) -> Any:
        """As Linen's. `variables`, such as a cache, add to the model's own or replace them."""
        flat = traverse_util.flatten_dict(self.variables) | traverse_util.flatten_dict(variables)
        streams = {"params": rngs} if isinstance(rngs, jax.Array) else rngs or {}
        name, merged = getattr(method, "__name__", method), traverse_util.unflatten_dict(flat)
        call, state, inputs = prepare(
            self.module, merged, name, Arguments(*args, **kwargs), streams, mutable
        )
        output, changes = serving.run(call, None, state, inputs, self.ranges)
        if mutable is False:
            return output
        after = traverse_util.unflatten_dict(flat | {path.parts: new for path, new in changes})
        return output, {key: tree for key, tree in after.items() if in_filter(mutable, key)}


def convert(model: nn.Module, variables: Mapping[str, Any]) -> ConvertedModule:
    setup = setup_of(model)
    model = as_class(setup.eval_model, type(model)) if setup.eval_model else model
    arguments = serving.arguments_of(setup.example)
    # With a cache, the example would count as a step of decoding.
    lasting = {key: tree for key, tree in variables.items() if key not in RECORDS}
    prepared = prepare_freely(model, lasting, setup.example.method, arguments)  # type: ignore[union-attr]
    subject: Any = prepared[0].subject
    leaves, ranges = serving.convert([prepared], quantizer_state(variables).ranges)
    values, _ = subject.tree.unflatten(
        [*leaves, *prepared[1][len(leaves) : subject.tree.num_leaves]]
    )
    own = traverse_util.unflatten_dict(dict(zip(subject.paths, values, strict=True)))
    return ConvertedModule(own, ranges, model)
