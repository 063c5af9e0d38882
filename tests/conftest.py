import pathlib

import jax
import pytest

# Several CPU devices, so that sharding is tested without an accelerator.
jax.config.update("jax_num_cpu_devices", 4)

# These compile many tiny programs, and assert nothing that LLVM's optimizations could change. Tests
# of exact bits run with them, as users do.
_MOSTLY_COMPILING = ("xla", "training", "tuning", "serving", "test_report.py", "test_docs.py")


@pytest.fixture(autouse=True, scope="module")
def _compile_quickly(request):
    first, *rest = request.path.relative_to(pathlib.Path(__file__).parent).parts
    quickly = first in _MOSTLY_COMPILING and rest != ["test_example.py"]
    jax.config.update("jax_disable_most_optimizations", quickly and jax.default_backend() == "cpu")
