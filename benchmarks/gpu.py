"""The tests and the benchmarks that need a GPU, one process at a time, within ten minutes.

python -m benchmarks.gpu
"""

import os
import pathlib
import subprocess
import sys

_TESTS = (
    "tests/training/test_accelerators.py tests/training/test_dot_general.py tests/test_kernels.py "
    "tests/numerics/test_transforms.py tests/numerics/test_one_pass.py tests/serving/test_wgmma.py"
)
# Arguments of `python`, with the seconds that each may take.
JOBS = {
    "-c __import__('jax').devices('gpu')": 20,
    f"-m pytest -v --tb=short -n 6 {_TESTS}": 170,
    "-m benchmarks.speed SwiGLU --size large --mode jit": 200,
    "-m benchmarks.speed W8A8 CNN --size large --mode jit": 90,
    "-m benchmarks.speed `w4` --size large --mode jit": 70,
    "-m benchmarks.speed `fake_quant` --size large --mode jit": 45,
}


def succeeds(job: str, seconds: int) -> bool:
    print(f"\n$ python {job}", flush=True)
    variables = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command, root = [sys.executable, *job.split()], pathlib.Path(__file__).parents[1]
    try:
        return not subprocess.call(command, cwd=root, env=variables, timeout=seconds)
    except subprocess.TimeoutExpired:
        print(f"Stopped after {seconds} s.")
        return False


def main() -> None:
    finding, *others = JOBS.items()
    if not succeeds(*finding):
        sys.exit("JAX finds no GPU.")
    if failed := [job for job, seconds in others if not succeeds(job, seconds)]:
        sys.exit("Failed: " + "; ".join(failed))


if __name__ == "__main__":
    main()
