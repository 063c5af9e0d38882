"""Differentiable quantization for JAX."""
