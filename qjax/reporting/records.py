"""The rows of a report. Signal-to-noise ratios are in decibels, and None where nothing was seen."""

import dataclasses

# A histogram has this many bins across the range, and this many more past each of its ends.
BINS_INSIDE, BINS_OUTSIDE = 32, 8


@dataclasses.dataclass(frozen=True)
class Figures:
    """What the rounding of one tensor did to the batch.

    Attributes:
      clipped: the share of values that lay more than half a step past an end code.
      non_finite: how many were NaN or infinite. No other figure counts them, or mask values.
      histogram: counts by position in each value's own range. The outermost bins are open-ended.
      range: the values of the end codes, if the whole tensor has one static range.
    """

    snr_db: float | None
    clipped: float | None
    non_finite: int
    histogram: tuple[int, ...]
    range: tuple[float, float] | None


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A tensor that a layer rounds."""

    role: str  # "weights", "input", "second input", "output" or "gradients".
    format: str
    granularity: str = "tensor"  # Or "channel", or "block".
    block_size: int | None = None
    static: bool = False  # Whether its range comes from calibration or training.
    figures: Figures | None = None


@dataclasses.dataclass(frozen=True)
class Layer:
    """A quantized op.

    Attributes:
      bytes_before: of the parameters that no earlier layer uses. None without a float model.
      bytes_after: of codes at their real width, scales and zero points.
      snr_db: of its result, against the float op on the same inputs.
      alone_snr_db: of the model's output, when no other layer is quantized.
      gradients: how training rounds the gradient of its result. It has no figures.
    """

    name: str
    kind: str
    tensors: tuple[Tensor, ...]
    bytes_before: int | None
    bytes_after: int
    snr_db: float | None = None
    alone_snr_db: float | None = None
    gradients: Tensor | None = None

    @property
    def clipped(self) -> float | None:
        """The largest clipped share among its tensors."""
        shares = (tensor.figures.clipped for tensor in self.tensors if tensor.figures)
        return max((share for share in shares if share is not None), default=None)

    @property
    def non_finite(self) -> int:
        return sum(tensor.figures.non_finite for tensor in self.tensors if tensor.figures)


@dataclasses.dataclass(frozen=True)
class FloatOp:
    """A product that is not quantized."""

    name: str
    kind: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Findings:
    """Attributes:
    bytes_before, bytes_after: of the whole model, with the parameters that stay float.
    output_snr_db: of all floating-point outputs together, against the float model's.
    non_finite_outputs: how many of those were NaN or infinite. None without a batch.
    inexact: for a converted model, by suffix, the ops whose bits that format does not guarantee.
    """

    layers: tuple[Layer, ...]
    float_ops: tuple[FloatOp, ...]
    bytes_before: int | None
    bytes_after: int
    output_snr_db: float | None = None
    non_finite_outputs: int | None = None
    inexact: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
