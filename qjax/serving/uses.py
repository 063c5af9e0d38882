"""Following each weight through a program, to the products that could take it packed."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from qjax.serving import moves, views
from qjax.serving.views import Scanned, View, Walk
from qjax.tracing import nesting
from qjax.xla.sites import Site
from qjax.xla.survey import Body

PICK = "pick"  # The kind of the sites that are added to catch the indices of a pick.
Views = list[View | None]


class Use(NamedTuple):
    """A site's operand that is a parameter, merely moved."""

    position: int
    view: View
    roles: moves.Roles

    @property
    def own_batch(self) -> tuple[int, ...]:
        """The batch axes that are the parameter's, not a pick's."""
        return tuple(axis for axis in self.roles.batch if axis not in self.view.gathered)

    @property
    def axes(self) -> tuple[Walk, ...]:
        """Of the parameter as a stack of matrices: [*stack, inputs, outputs]."""
        parts = [*([axis] for axis in self.own_batch), self.roles.summed, self.roles.free]
        merged = (views.joined(self.view.axes[axis] for axis in part) for part in parts)
        return (*(pick.walk for pick in self.view.picks), *merged)


@dataclasses.dataclass
class Uses:
    """Attributes:
    by_site: the uses that were found.
    others: by leaf, a primitive that needs its values and is no such site.
    changing: the leaves that do not keep their values through the program.
    """

    by_site: dict[Site, Use] = dataclasses.field(default_factory=dict)
    others: dict[int, str] = dataclasses.field(default_factory=dict)
    changing: set[int] = dataclasses.field(default_factory=set)

    def walk(self, body: Body, arguments: Sequence[View | None], depth: int = 0) -> Views:
        """The views among the results. It adds sites to `body` for the picks that it finds."""
        jaxpr, _ = nesting.opened(body.closed)
        known: dict[Any, View | None] = dict(zip(jaxpr.invars, arguments, strict=True))

        def read(atoms: Sequence[Any]) -> Views:
            return [None if isinstance(a, core.Literal) else known.get(a) for a in atoms]

        for index, equation in enumerate(jaxpr.eqns):
            if any(operands := read(equation.invars)):
                results = self._through(body, index, equation, operands, depth)
                known.update(zip(equation.outvars, results, strict=False))
        return read(jaxpr.outvars)

    def _through(
        self, body: Body, index: int, equation: core.JaxprEqn, operands: Views, depth: int
    ) -> Views:
        name = equation.primitive.name
        if site := body.sites.get(index):
            if use := _use(site, equation, operands):
                self.by_site[site], operands[use.position] = use, None
        elif closed := _bodies(equation):
            bodies = body.inner.get(index) or [Body(each) for each in closed]
            results = self._nested(equation, bodies, operands, depth)
            if name in ("jit", "closed_call") and (bodies[0].sites or bodies[0].inner):
                body.inner[index] = bodies
                return results
            # What was picked in there, its indices cannot follow out of their trace.
            outer = {pick for view in operands if view for pick in view.picks}
            inside = [view for view in results if view and not _are_known(view, outer)]
            self._need(inside, name)
            return [None if view in inside else view for view in results]
        elif operands[0] and not any(operands[1:]):
            catcher = Site(PICK, PICK, (), ())
            if result := moves.moved(equation, operands[0], catcher):
                if result.picks and result.picks[-1].index is catcher:
                    body.sites[index] = catcher
                return [result]
        self._need(operands, name)
        return []

    def _nested(
        self, equation: core.JaxprEqn, bodies: list[Body], operands: Views, depth: int
    ) -> Views:
        name = equation.primitive.name
        if name == "cond":
            merged = list(zip(*(self.walk(b, operands[1:], depth) for b in bodies), strict=True))
            self._need((view for each in merged if len(set(each)) > 1 for view in each), name)
            return [each[0] if len(set(each)) == 1 else None for each in merged]
        if name == "while":
            for_test, for_body, carry = nesting.split_while(equation, operands)
            self.walk(bodies[0], for_test + carry, depth)
            return self._carried(carry, self.walk(bodies[1], for_body + carry, depth))
        if name != "scan":
            return self.walk(bodies[0], operands, depth)
        constants, carry, scanned = nesting.split_scan(equation, operands)
        slices = [view and view.picked(0, Scanned(depth), []) for view in scanned]
        self._need((v for v, sliced in zip(scanned, slices, strict=True) if not sliced), name)
        ends = self.walk(bodies[0], constants + carry + slices, depth + bodies[0].is_stacked)
        stacks = {sliced: view for sliced, view in zip(slices, scanned, strict=True) if sliced}
        self._need((view for view in ends[len(carry) :] if view not in stacks), name)
        return [*self._carried(carry, ends[: len(carry)]), *map(stacks.get, ends[len(carry) :])]

    def _carried(self, before: Views, after: Views) -> Views:
        for old, new in zip(before, after, strict=True):
            self.changing |= {view.leaf for view in (old, new) if view and old != new}
        return before

    def _need(self, operands: Iterable[View | None], primitive: str) -> None:
        for view in filter(None, operands):
            self.others.setdefault(view.leaf, primitive)


def find_uses(body: Body, shapes: Mapping[int, Sequence[int]]) -> tuple[Uses, Views]:
    """For the leaves with these shapes. Also the views among the program's results."""
    uses, count = Uses(), len(nesting.opened(body.closed)[0].invars)
    start = [View(i, views.whole(shapes[i])) if i in shapes else None for i in range(count)]
    return uses, uses.walk(body, start)


def _use(site: Site, equation: core.JaxprEqn, operands: Views) -> Use | None:
    for operand in () if site.obstacle else site.operands:
        view = operands[operand.position]
        if operand.leaves and view and (roles := moves.roles(equation, operand.position)):
            # One matrix for each index is what a matmul can take, if it does not add them up.
            in_matmul = equation.primitive.name == "dot_general"
            if not view.gathered or (in_matmul and not {*view.gathered} & {*roles.summed}):
                return Use(operand.position, view, roles)
    return None


def _bodies(equation: core.JaxprEqn) -> list[Any]:
    """Not a shard_map's, where a weight is quantized piece by piece."""
    name, params = equation.primitive.name, equation.params
    if name == "cond":
        return [] if "branches_platforms" in params else list(params["branches"])
    keys = {"scan": ["jaxpr"], "while": ["cond_jaxpr", "body_jaxpr"]}
    keys |= {call: [key] for call, key in nesting.GROUPING.items()}
    return [params[key] for key in keys.get(name, ["call_jaxpr"] * (name in nesting.CUSTOM))]


def _are_known(view: View, outer: set[views.Pick]) -> bool:
    return all(pick in outer or not isinstance(pick.index, Site) for pick in view.picks)
