"""What the benchmarks of whole models share: a training step, rows of results, a command line."""

import argparse
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

ON_CPU = jax.default_backend() == "cpu"


def traced_step(model: nnx.Module, x: jax.Array) -> tuple[Any, list[jax.Array]]:
    """An Adam step on a classifier's loss, and the state that it takes before `x`."""
    graphdef, state = nnx.split((model, nnx.Optimizer(model, optax.adam(1e-4), wrt=nnx.Param)))
    arrays, tree = jax.tree.flatten(state)

    def step(arrays: list[jax.Array], x: jax.Array) -> list[jax.Array]:
        def loss(model: nnx.Module) -> jax.Array:
            logits = model(x).astype(jnp.float32)
            labels = jnp.arange(logits[..., 0].size).reshape(logits.shape[:-1]) % 10
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        model, optimizer = nnx.merge(graphdef, tree.unflatten(arrays))
        optimizer.update(model, nnx.grad(loss)(model))
        return jax.tree.leaves(nnx.state((model, optimizer)))

    return jax.jit(step).trace(arrays, x), arrays


def compiled_step(model: nnx.Module, x: jax.Array) -> tuple[Any, Callable[[], object]]:
    """An Adam step's executable, and a function that takes one step with it."""
    traced, arrays = traced_step(model, x)
    executable = traced.lower().compile()
    return executable, lambda: executable(arrays, x)


def peak_bytes(executable: Any) -> int:
    use = executable.memory_analysis()
    return use.temp_size_in_bytes + use.argument_size_in_bytes + use.output_size_in_bytes


def seconds(run: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = run()
    return time.perf_counter() - start, result


def verdict(goal: str, met: bool) -> str:
    return f"goal {goal} {'met' if met else 'MISSED'}"


def print_row(
    title: str, results: Mapping[str, float], unit: str, per_unit: float, *notes: str
) -> None:
    columns = [
        f"{name} {value / per_unit:.3g} {unit}"
        + (f" ({value / results['float']:.2f}x)" if name != "float" and "float" in results else "")
        for name, value in results.items()
    ]
    print(f"  {title:19} {' | '.join([*columns, *notes])}", flush=True)


def run_parts(description: str, parts: Mapping[str, Callable[[], None]]) -> None:
    """Runs the parts that the command line names, or all."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="part", help=f"any of: {', '.join(parts)}")
    chosen = parser.parse_args().parts or parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"unknown part {min(unknown)!r}")
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for name in chosen:
        print(name)
        parts[name]()
