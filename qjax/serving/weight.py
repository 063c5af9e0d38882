"""`PackedWeight`: what stands in a converted model where a quantized parameter stood."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp

from qjax.kernels.weights.matrix import Matrix
from qjax.kernels.weights.products import partitioned_by_xla
from qjax.recipe import Format
from qjax.serving import views
from qjax.serving.views import Walk


class Form(NamedTuple):
    """One way in which a model quantizes a parameter.

    Attributes:
      axes: of the parameter as a stack of matrices: [*stack, inputs, outputs].
      rounding: tells it from other forms with the same axes.
      meets_codes: whether it meets 8-bit activations, in a matmul on the codes of both.
    """

    axes: tuple[Walk, ...]
    rounding: str
    meets_codes: bool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PackedWeight:
    """A parameter as packed codes and scales. It is a pytree.

    Attributes:
      matrices: one for each of `forms`.
      values: the float parameter, only if the model also uses it unquantized.
      path: where it was when it was converted, which names its layer.
      shape, dtype: of the float parameter.
    """

    matrices: tuple[Matrix, ...]
    values: jax.Array | None
    forms: tuple[Form, ...] = dataclasses.field(metadata={"static": True})
    path: str = dataclasses.field(metadata={"static": True})
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    dtype: Any = dataclasses.field(metadata={"static": True})

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(x.size * jax.dtypes.itemsize_bits(x.dtype) // 8 for x in jax.tree.leaves(self))

    def __repr__(self) -> str:
        formats = ", ".join(str(getattr(m, "format", m)) for m in self.matrices)
        return f"PackedWeight({self.dtype}{list(self.shape)} as {formats})"

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError(
            f"{self.path!r} is packed. Call the converted model itself and not a layer of it, or "
            "take the weight's .dequantize()."
        )

    @jax.jit
    def dequantize(self) -> jax.Array:
        """The real values of the codes, in the parameter's shape and dtype."""
        m, axes = self.matrices[0], self.forms[0].axes
        sharding = jax.typeof(m.data).sharding
        names = list(sharding.spec)
        names[-2:] = names[:-3:-1] if m.by_output else names[-2:]
        spec = [None] * self.ndim
        for axis, name in zip(leading_axes(axes, self.shape), names, strict=True):
            if axis is not None:
                spec[axis] = name
        restore = functools.partial(_restored, axes=axes, shape=self.shape)
        return partitioned_by_xla(restore, sharding.update(spec=jax.P(*spec)))(m).astype(self.dtype)


def form_of(
    axes: tuple[Walk, ...],
    weights: Format,
    blocked_length: int,
    marks: tuple[str, ...],
    activations: Format | None,
) -> Form:
    """`marks` name whatever else decides the codes, such as a cast on the way."""
    rounding = (weights.model_dump_json(exclude_defaults=True), str(blocked_length), *marks)
    in_bytes = all(
        format and format.format in ("int8", "e4m3", "e5m2") and format.by != "block"
        for format in (weights, activations)
    )
    return Form(axes, " ".join(rounding), in_bytes)


def is_packed(x: Any) -> bool:
    return isinstance(x, PackedWeight)


def leading_axes(axes: tuple[Walk, ...], shape: tuple[int, ...]) -> list[int | None]:
    """For each of `axes`, the parameter's axis that is cut into the same pieces when it is."""
    spans = {math.prod(shape[axis:]): axis for axis in range(len(shape))}
    return [spans.get(math.prod(walk[0])) if walk else None for walk in axes]


def real_values(m: Matrix) -> jax.Array:
    """[*stack, inputs, outputs], in float32."""
    values = m.widened().dequantized()
    return jnp.matrix_transpose(values) if m.by_output else values


def _restored(m: Matrix, axes: tuple[Walk, ...], shape: tuple[int, ...]) -> jax.Array:
    return views.restored(real_values(m), axes, shape)
