import os

import pytest

from qjax import runtimes


@pytest.mark.skipif(not os.environ.get("QJAX_ALL_RUNTIMES"), reason="QJAX_ALL_RUNTIMES is not set")
def test_no_runtime_is_missing():
    """The other tests use whichever are installed, so a missing one would go unnoticed."""
    assert [runtime.name for runtime in runtimes.ALL if not runtime.is_installed()] == []
