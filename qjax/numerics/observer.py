"""What a `FakeQuant` layer computes. The NNX and Linen layers add only the keeping of state."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from qjax.errors import NotCalibratedError
from qjax.numerics.checks import as_real
from qjax.numerics.fake import fake_quant
from qjax.numerics.guard import if_calibrated
from qjax.numerics.learned import learned_fake_quant
from qjax.numerics.ranges import EMPTY, Range, moving_average
from qjax.numerics.scales import find_range, scale_and_zero_point
from qjax.numerics.spec import Spec

_MISSING = "range in a FakeQuant layer (a call in train mode sets it)"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Observer:
    """Fake quantization in a stored range.

    The range is a moving average. If `learned`, it is that of the first batch instead, and
    parameters that start at zero are added to its step and offset. No parameter then has to be
    set from data, and weight decay pulls towards the first range, not towards a step of zero.
    """

    spec: Spec
    momentum: float
    learned: bool

    def __post_init__(self) -> None:
        if not isinstance(self.spec, Spec):
            raise TypeError(f"spec must be a Spec, such as Spec('int8'); got {self.spec!r}.")
        if not 0 <= self.momentum <= 1:
            raise ValueError(f"momentum must be between 0 and 1; got {self.momentum}.")

    @property
    def stateless(self) -> bool:
        """Blocks lie within one example, so their scales come from each input."""
        return self.spec.block_size is not None and not self.learned

    @property
    def parameter_names(self) -> tuple[str, ...]:
        if not self.learned:
            return ()
        return ("step",) if self.spec.symmetric else ("step", "offset")

    def empty_range(self, shape: tuple[int, ...]) -> Range:
        """The range before any data, for inputs of `shape`."""
        low, high = (jnp.full(self.spec.scale_shape(shape), end, jnp.float32) for end in EMPTY)
        return low, high

    @jax.jit
    def update(self, stored: Range, x: jax.Array) -> Range:
        """The range after seeing `x`."""
        batch = find_range(as_real(x), self.spec)
        if batch[0].shape != stored[0].shape:
            raise ValueError(
                f"An input of shape {x.shape} has ranges of shape {batch[0].shape} under "
                f"{self.spec}, but this layer holds {stored[0].shape}."
            )
        return moving_average(stored, batch, 1.0 if self.learned else self.momentum)

    def __call__(
        self,
        x: jax.Array,
        stored: Range,
        parameters: list[jax.Array],
        frozen: bool,
        key: jax.Array | None,
    ) -> jax.Array:
        """`x` rounded. A frozen range that is still empty is an error."""
        traced = isinstance(stored[0], jax.core.Tracer)
        if frozen and not traced and np.all(np.asarray(stored[0]) == np.inf):
            raise NotCalibratedError(_MISSING)
        return self._round(as_real(x), stored, parameters, key, check=frozen and traced)

    @functools.partial(jax.jit, static_argnames="check")
    def _round(
        self,
        x: jax.Array,
        stored: Range,
        parameters: list[jax.Array],
        key: jax.Array | None,
        check: bool,
    ) -> jax.Array:
        scale, zero_point = scale_and_zero_point(*stored, self.spec)
        if check:
            scale = if_calibrated(jnp.any(stored[0] != np.inf), scale, _MISSING)
        if not self.learned:
            offset = None if self.spec.symmetric else zero_point
            return fake_quant(x, self.spec, scale=scale, zero_point=offset, key=key)
        start = (scale, -zero_point.astype(jnp.float32) * scale)
        learned = [first + change for first, change in zip(start, parameters, strict=False)]
        return learned_fake_quant(x, self.spec, *learned, batched=x.ndim > 1, key=key)
