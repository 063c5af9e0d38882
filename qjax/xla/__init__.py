"""Recipes for XLA: each matmul and convolution gets quantized operands; the rest stays as it is."""
