"""Products with quantized weights, which stay quantized in memory."""

from qjax.kernels.weights.products import convolution, product

__all__ = ["convolution", "product"]
