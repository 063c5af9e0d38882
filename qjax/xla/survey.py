"""Finding and naming every product of a jaxpr, by following its operands back to the state."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from qjax.tracing import nesting
from qjax.tracing.naming import layer_name
from qjax.xla import sites
from qjax.xla.sites import Site

# Kernels that hold products which no jaxpr shows.
_OPAQUE = ("dot_product_attention", "scaled_matmul", "scaled_dot", "ffi_call")


class Feeder(NamedTuple):
    """The latest layer with weights that feeds a value, and how many products have followed it."""

    order: int = 0
    name: str = "input"
    products: int = 0


class Origin(NamedTuple):
    """What a value is made from."""

    leaves: frozenset[int] = frozenset()  # Weights. Empty once it depends on the inputs.
    is_activation: bool = False
    feeder: Feeder = Feeder()


ACTIVATION = Origin(is_activation=True)


@dataclasses.dataclass(eq=False)
class Body:
    """A jaxpr, with what was found in its equations, by their position."""

    closed: Any
    sites: dict[int, Site] = dataclasses.field(default_factory=dict)
    inner: dict[int, list["Body"]] = dataclasses.field(default_factory=dict)
    is_stacked: bool = False  # Whether it is the body of a scan over layers.

    def all_sites(self) -> Iterator[Site]:
        for index in sorted({*self.sites, *self.inner}):
            if index in self.sites:
                yield self.sites[index]
            for body in self.inner.get(index, ()):
                yield from body.all_sites()


def survey(closed: Any, arguments: Sequence[Origin], leaf_paths: Sequence[str]) -> Body:
    return _Surveyor(leaf_paths).walk(closed, arguments, ())[0]


class _Surveyor:
    def __init__(self, leaf_paths: Sequence[str]) -> None:
        self._leaf_paths, self._layers = leaf_paths, 0

    def walk(
        self, closed: Any, arguments: Sequence[Origin], stack: tuple[int, ...]
    ) -> tuple[Body, list[Origin]]:
        body, (jaxpr, _) = Body(closed), nesting.opened(closed)
        origins = dict(zip(jaxpr.invars, arguments, strict=True))

        def read(atoms: Sequence[Any]) -> list[Origin]:
            return [
                Origin() if isinstance(a, core.Literal) else origins.get(a, Origin()) for a in atoms
            ]

        for index, equation in enumerate(jaxpr.eqns):
            operands = read(equation.invars)
            if found := self._nested(equation, operands, stack):
                bodies, results = found
                if any(inner.sites or inner.inner for inner in bodies):
                    body.inner[index] = bodies
            else:
                result = _picked_weights(equation, operands) or _joined(operands)
                if site := self._site(equation, operands, stack):
                    body.sites[index] = site
                    result = result._replace(feeder=self._after(site, result.feeder))
                results = [result] * len(equation.outvars)
            origins.update(zip(equation.outvars, results, strict=True))
        return body, read(jaxpr.outvars)

    def _site(
        self, equation: core.JaxprEqn, origins: list[Origin], stack: tuple[int, ...]
    ) -> Site | None:
        primitive, leaves = equation.primitive.name, [origin.leaves for origin in origins]
        if sites.is_embedding_lookup(equation) and leaves[0] and origins[1].is_activation:
            kind = "embedding"
        elif primitive in sites.PRODUCTS:
            kind = sites.PRODUCTS[primitive]
            # Of two weights, the first is the layer's input: a learned query, say.
            leaves[0] = frozenset() if leaves[1] else leaves[0]
            kind = "matmul" if kind == "dense" and not any(leaves) else kind
        elif _hides_products(equation):
            name = self._name(frozenset(), origins, primitive)
            return Site(name, "unreachable", (), stack, f"it is inside `{primitive}`, out of reach")
        else:
            return None
        operands = sites.operands_of(equation, leaves)
        name = self._name(frozenset().union(*leaves[:2]), origins, kind)
        return Site(name, kind, operands, stack, sites.obstacle(operands))

    def _after(self, site: Site, feeder: Feeder) -> Feeder:
        self._layers += 1
        if site.leaves:
            return Feeder(self._layers, site.name)
        return feeder if site.obstacle else Feeder(self._layers, feeder.name, feeder.products + 1)

    def _name(self, leaves: frozenset[int], origins: list[Origin], kind: str) -> str:
        own = layer_name(self._leaf_paths[leaf] for leaf in leaves)
        # Behind one fused projection, the two products of attention must not share a range.
        _, feeder, before = _joined(origins).feeder
        return own or f"{feeder}/{kind}{before + 1 if before else ''}"

    def _nested(
        self, equation: core.JaxprEqn, operands: list[Origin], stack: tuple[int, ...]
    ) -> tuple[list[Body], list[Origin]] | None:
        """The bodies of a call or of control flow, and the origins of its results."""
        name, params = equation.primitive.name, equation.params
        if name in nesting.GROUPING or name in nesting.CUSTOM or name == "shard_map":
            closed = params[
                "jaxpr" if name == "shard_map" else nesting.GROUPING.get(name, "call_jaxpr")
            ]
            body, results = self.walk(closed, operands, stack)
            return [body], results
        if name == "cond" and "branches_platforms" not in params:
            walks = [self.walk(branch, operands[1:], stack) for branch in params["branches"]]
            results = [_joined(each) for each in zip(*(ends for _, ends in walks), strict=True)]
            return [body for body, _ in walks], results
        if name == "scan":
            constants, carry, scanned = nesting.split_scan(equation, operands)
            is_stacked = any(origin.leaves for origin in scanned)
            arguments = [*constants, *map(_carried, carry), *scanned]
            body, results = self.walk(
                params["jaxpr"], arguments, stack + (params["length"],) * is_stacked
            )
            body.is_stacked = is_stacked
            return [body], results
        if name == "while":
            for_test, for_body, carry = nesting.split_while(equation, operands)
            carry = [*map(_carried, carry)]
            test, _ = self.walk(params["cond_jaxpr"], for_test + carry, stack)
            body, results = self.walk(params["body_jaxpr"], for_body + carry, stack)
            return [test, body], results
        return None


def _joined(origins: Sequence[Origin]) -> Origin:
    feeder = max((origin.feeder for origin in origins), default=Feeder())
    if any(origin.is_activation for origin in origins):
        return Origin(is_activation=True, feeder=feeder)
    return Origin(frozenset().union(*(origin.leaves for origin in origins)), feeder=feeder)


def _carried(origin: Origin) -> Origin:
    """A loop's state is an activation, even if it starts as zeros; a carried weight stays one."""
    return origin if origin.leaves else origin._replace(is_activation=True)


def _picked_weights(equation: core.JaxprEqn, operands: list[Origin]) -> Origin | None:
    """Whole matrices that are picked from a stack of them, as experts are, are still weights."""
    if equation.primitive.name in ("gather", "dynamic_slice") and operands[0].leaves:
        sizes = equation.params["slice_sizes"]
        if len(sizes) > 2 and sizes[0] == 1 and sum(size > 1 for size in sizes) > 1:
            return operands[0]
    return None


def _hides_products(equation: core.JaxprEqn) -> bool:
    return equation.primitive.name.startswith(_OPAQUE) or any(
        inner.primitive.name in sites.PRODUCTS or _hides_products(inner)
        for jaxpr in core.jaxprs_in_params(equation.params)
        for inner in jaxpr.eqns
    )
