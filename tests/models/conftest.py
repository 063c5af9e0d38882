import jax
import pytest


@pytest.fixture
def quick_compiles():
    """For tests of what is lifted and written. XLA's optimizer takes most of their time.

    That the bits survive the optimizer is left to the tests of whole networks.
    """
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
