"""Quantizers to place by hand in a Flax NNX model."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from qjax import lut
from qjax.lut.table import Source
from qjax.numerics import Spec, fake_quant
from qjax.numerics.observer import Observer


class FakeQuant(nnx.Module):
    """Rounds activations to `spec`, in a range that follows them in train mode.

    `eval()` freezes the range, which is kept as `nnx.BatchStat`. Mask values, infinities and NaN
    never enter it. A spec with blocks keeps no range: it takes its scales from each input.

    Args:
      spec: the format, the grouping, and how the range of a batch is found.
      shape: the shape of an input, with any batch size. Needed only if `spec` has an axis.
      momentum: of the moving average, which starts at the range of the first batch.
      learned: train the step (LSQ), and the offset of an asymmetric spec (LSQ+), from the range
        of the first batch on. The parameters `step` and `offset` hold the change since then.
      use_running_average: start in eval mode.
    """

    def __init__(
        self,
        spec: Spec,
        shape: tuple[int, ...] | None = None,
        *,
        momentum: float = 0.99,
        learned: bool = False,
        use_running_average: bool = False,
    ) -> None:
        self.observer = nnx.static(Observer(spec, momentum, learned))
        self.use_running_average = use_running_average
        if self.observer.stateless:
            return
        if shape is None and spec.axis is not None:
            raise ValueError(f"{spec} has a range per index: pass the shape of an input.")
        low, high = self.observer.empty_range(tuple(shape or ()))
        self.low, self.high = nnx.BatchStat(low), nnx.BatchStat(high)
        for name in self.observer.parameter_names:
            setattr(self, name, nnx.Param(jnp.zeros_like(low)))

    def __call__(self, x: jax.Array, *, key: jax.Array | None = None) -> jax.Array:
        """`x` rounded; stochastically with a `key`."""
        if self.observer.stateless:
            return fake_quant(x, self.observer.spec, key=key)
        stored = self.low.get_value(), self.high.get_value()
        if not self.use_running_average:
            stored = self.observer.update(stored, x)
            self.low[...], self.high[...] = stored
        parameters = [getattr(self, name)[...] for name in self.observer.parameter_names]
        return self.observer(x, stored, parameters, self.use_running_average, key)

    def set_view(self, use_running_average: bool | None = None) -> None:
        """The hook through which `nnx.view` sets the mode.

        Args:
          use_running_average: if True, the range is frozen.
        """
        if use_running_average is not None:
            self.use_running_average = use_running_average


class LutActivation(nnx.Module):
    """An activation computed by a table: `qjax.lut.activation` as a layer.

    It takes the arguments of `qjax.lut.build`. With `trainable`, the real value of each entry is
    the parameter `values`, which starts at `fn`.
    """

    def __init__(
        self,
        fn: Source,
        in_scale: float,
        in_zero_point: int,
        out_scale: float,
        out_zero_point: int,
        dtype: DTypeLike = "int8",
        *,
        trainable: bool = False,
    ) -> None:
        self.grids = (
            float(in_scale),
            int(in_zero_point),
            float(out_scale),
            int(out_zero_point),
            dtype,
        )
        lut.build(fn, *self.grids)  # Bad arguments are reported here, not at the first call.
        self.fn = nnx.data(fn) if hasattr(fn, "shape") else fn
        self.values = nnx.Param(lut.sample(fn, *self.grids)) if trainable else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return lut.activation(x, self._source(), *self.grids)

    def table(self) -> lut.Table:
        """The table as it stands, for deployment."""
        return lut.build(self._source(), *self.grids)

    def _source(self) -> Source:
        return self.fn if self.values is None else self.values[...]
