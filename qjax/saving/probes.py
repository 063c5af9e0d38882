"""Whether a Linen module fits a file.

A module shows its parameters only when it is called. So the file keeps the types of the example's
arguments, and `load` traces that call again.
"""

from typing import Any

import jax
import pydantic
from flax import errors
from jax.interpreters.partial_eval import dce_jaxpr

from qjax.files.packed.description import Array, Probe
from qjax.linen.converted import ConvertedModule
from qjax.linen.wrapped import prepare_freely, setup_of
from qjax.saving.names import named
from qjax.serving.weight import is_packed
from qjax.wrapping import serving
from qjax.wrapping.arguments import Arguments, split


def probe_of(model: ConvertedModule) -> Probe | None:
    """None unless the example is of `__call__`, with arrays, plain options and dicts of those."""
    example = setup_of(model.module).example
    if example is None or example.method != "__call__":
        return None
    given = serving.arguments_of(example)
    args, kwargs = jax.tree.map(
        lambda x: Array.like(x) if isinstance(x, jax.ShapeDtypeStruct) else x,
        (given.args, given.kwargs),
    )
    try:
        probe = Probe.model_validate_json(Probe(args=args, kwargs=kwargs).model_dump_json())
    except pydantic.ValidationError:
        return None
    # JSON turns some arguments, such as enums, into others.
    if repr(split(arguments_of(probe)).signature) != repr(example.signature):
        return None
    return probe.model_copy(update={"unread": (*sorted(_unread(model, given)),)})


def arguments_of(probe: Probe) -> Arguments:
    args, kwargs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, Array) else x,
        (probe.args, probe.kwargs),
    )
    return Arguments(*args, **kwargs)


def check_fits(model: ConvertedModule, probe: Probe) -> None:
    try:
        spare = _unread(model, arguments_of(probe)).difference(probe.unread)
    except (errors.FlaxError, TypeError, ValueError) as error:
        raise ValueError(
            f"The module does not fit the file, on the example that it was converted with: {error}"
            "\nIf it is meant to take other inputs, give load its variables, which may be abstract."
        ) from error
    if spare:
        raise ValueError(f"The file has {min(spare)!r}, which the model does not read.")


def _unread(model: ConvertedModule, arguments: Arguments) -> set[str]:
    def abstract(x: Any) -> Any:
        return jax.ShapeDtypeStruct(x.shape, x.dtype) if is_packed(x) else x

    def output(params: Any, others: Any, inputs: list[Any]) -> Any:
        variables = others | {"params": params}
        call, state, _ = prepare_freely(model.module, variables, "__call__", arguments)
        return call.subject.call(call.method, call.signature, state, inputs)[0]

    others = jax.tree.map(abstract, dict(model.variables), is_leaf=is_packed)
    params = others.pop("params", {})
    jaxpr = jax.make_jaxpr(output)(params, others, [*split(arguments).shapes()]).jaxpr
    _, are_read = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    names = (name for name, _ in named(params, ("params",)))
    return {name for name, is_read in zip(names, are_read, strict=False) if not is_read}
