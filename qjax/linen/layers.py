"""Quantizers to place by hand in a Flax Linen model."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike

from qjax import lut
from qjax.lut.table import Source
from qjax.numerics import Spec, fake_quant
from qjax.numerics.observer import Observer


class FakeQuant(nn.Module):
    """`qjax.nnx.FakeQuant` for Linen. It is used like `nn.BatchNorm`.

    The range lives in the collection "batch_stats", which must be mutable in training.
    `use_running_average` is given either here or in the call.
    """

    spec: Spec
    momentum: float = 0.99
    learned: bool = False
    use_running_average: bool | None = None

    @nn.compact
    def __call__(
        self, x: jax.Array, use_running_average: bool | None = None, *, key: jax.Array | None = None
    ) -> jax.Array:
        observer = Observer(self.spec, self.momentum, self.learned)
        if observer.stateless:
            return fake_quant(x, self.spec, key=key)
        frozen = nn.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )
        low = self.variable("batch_stats", "low", lambda: observer.empty_range(x.shape)[0])
        high = self.variable("batch_stats", "high", lambda: observer.empty_range(x.shape)[1])
        parameters = [
            self.param(name, nn.initializers.zeros, low.value.shape, jnp.float32)
            for name in observer.parameter_names
        ]
        if self.is_initializing():  # The example given to `init` is no data.
            return fake_quant(x, self.spec, key=key)
        if not frozen:
            low.value, high.value = observer.update((low.value, high.value), x)
        return observer(x, (low.value, high.value), parameters, frozen, key)


class LutActivation(nn.Module):
    """`qjax.nnx.LutActivation` for Linen."""

    fn: Source
    in_scale: float
    in_zero_point: int
    out_scale: float
    out_zero_point: int
    dtype: DTypeLike = "int8"
    trainable: bool = False

    def setup(self) -> None:
        self.grids = (
            self.in_scale,
            self.in_zero_point,
            self.out_scale,
            self.out_zero_point,
            self.dtype,
        )
        self.source = (
            self.param("values", lambda _: lut.sample(self.fn, *self.grids))
            if self.trainable
            else self.fn
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        return lut.activation(x, self.source, *self.grids)

    def table(self) -> lut.Table:
        """The table as it stands: `layer.apply(variables, method="table")`."""
        return lut.build(self.source, *self.grids)
