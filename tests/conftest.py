import pathlib

import jax
import pytest

# Several CPU devices, so that sharding is tested without an accelerator.
jax.config.update("jax_num_cpu_devices", 4)

# These compile many tiny programs, and assert nothing that LLVM's optimizations could change. Tests
# of exact bits run with them, as users do.
_MOSTLY_COMPILING = {"xla", "training", "tuning", "serving"} | {
    f"test_{name}.py"
    for name in ("report", "docs", "mixing", "errors", "recipe", "transformer_examples")
}


@pytest.fixture(autouse=True, scope="module")
def _compile_quickly(request):
    parts = request.path.relative_to(pathlib.Path(__file__).parent).parts
    quickly = not _MOSTLY_COMPILING.isdisjoint(parts)
    quickly &= request.path.name != "test_example.py"  # It mostly computes.
    jax.config.update("jax_disable_most_optimizations", quickly and jax.default_backend() == "cpu")
