"""What `import qjax` costs, by what it loads."""

import subprocess
import sys

PROGRAM = """
import sys

import qjax

def loaded(*packages):
    return sorted(name for name in sys.modules if f"{name}.".startswith(packages))

assert loaded("qjax.", "jax.") == ["qjax"]
qjax.fake_quant
assert loaded("flax.", "pydantic.", "qjax.integer.") == []

import jax

def use_everything():
    assert all(getattr(qjax, name) for name in qjax.__all__)

# A name may first be used under a transformation, so no module may compute as it is imported.
assert not jax.make_jaxpr(use_everything)().eqns
heavy = ("jax.experimental.pallas.", "jax.experimental.sparse.", "typer.")
assert loaded(*heavy, "ai_edge_litert.", "onnx.", "onnxruntime.", "huggingface_hub.") == []
jax.config.update("jax_num_cpu_devices", 2)  # It raises once a backend has started.
"""


def test_modules_load_when_they_are_used():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
