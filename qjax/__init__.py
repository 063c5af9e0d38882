"""Differentiable quantization for JAX: what you train is what you ship, bit for bit."""

import lazy_loader

__version__ = "0.5.0"
# Each name in __init__.pyi is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
