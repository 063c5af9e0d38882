"""Automatic mixed precision."""

import itertools

import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import qjax
from qjax.recipe.mixing import knapsack
from tests.models.support import Net, calibrated, normal, relative_error

X, HELD_OUT = normal(64, 8), normal(64, 8, seed=1)


def lopsided():
    """Most of its weights are in a branch that hardly matters."""
    rngs = nnx.Rngs(0)
    first = Net(
        lambda m, x: m.after(nnx.relu(x @ m.kernel[...])),
        kernel=nnx.Param(normal(8, 16)),
        after=nnx.Linear(16, 4, rngs=rngs),
    )
    layers = {"first": first, "bulk[0]": nnx.Linear(8, 128, rngs=rngs)}
    return Net(lambda m, x: (m.first(x), getattr(m, "bulk[0]")(x) * 1e-3), **layers)


@pytest.mark.parametrize("preset", ["w4a4", "w8"])
def test_the_result_fits_beats_the_uniform_recipe_and_can_be_saved(preset, tmp_path):
    model, base = lopsided(), qjax.Recipe.load(preset).model_dump(exclude_unset=True)
    base["rules"][0]["weights"] |= {"format": "int4", "narrow": False}
    uniform = calibrated(model, X, recipe=qjax.Recipe(**base))
    before = qjax.report(uniform, X)
    recipe = qjax.mix_precision(
        model, qjax.Recipe(**base), [X], max_bytes=before.bytes_after, formats=["int2", "int8"]
    )
    (tmp_path / "mixed.yaml").write_text(recipe.to_yaml())
    assert qjax.Recipe.load(tmp_path / "mixed.yaml") == recipe

    mixed = calibrated(model, X, recipe=recipe)
    after = qjax.report(mixed, X)
    assert after.bytes_after <= before.bytes_after
    errors = [relative_error(m(HELD_OUT)[0], model(HELD_OUT)[0]) for m in (mixed, uniform)]
    assert errors[0] < 0.8 * errors[1]
    assert recipe.rule_for("bulk[0]", "dense").weights.format == "int2"
    activations = [
        [(layer.name, t.format) for layer in r.layers for t in layer.tensors if t.role != "weights"]
        for r in (before, after)
    ]
    assert activations[0] == activations[1]


def test_in_linen_what_the_recipe_leaves_in_float_stays_so():
    model = nn.Sequential([nn.Dense(8), nn.Dense(64), nn.Dense(4)])
    variables = model.init(jax.random.key(0), X)
    base = qjax.Recipe(target="xla", rules=[{"match": "layers_0"}, {"weights": {}}])
    arguments = {"batches": [X, X[:5]], "formats": ["int4", "int8"]}
    recipe = qjax.linen.mix_precision(model, variables, base, max_bytes=1400, **arguments)
    weights = [recipe.rule_for(f"layers_{i}", "dense").weights for i in range(3)]
    assert [w and w.format for w in weights] == [None, "int4", "int8"]
    with pytest.raises(ValueError, match="at least 1216"):
        qjax.linen.mix_precision(
            model, variables, base, max_bytes=1215, batches=[X], formats=["int4"]
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batches": X}, "iterable of batches"),
        ({"batches": []}, "no batches"),
        ({"max_bytes": float("nan")}, "positive number"),
        ({"formats": "int4"}, "must list"),
        ({"formats": ["nf4"]}, "int2 to int8"),
        ({"formats": ["int3"], "recipe": "w4"}, "no true size"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        qjax.mix_precision(
            lopsided(), **{"recipe": "int8", "batches": [X], "max_bytes": 1e6} | change
        )


@pytest.mark.parametrize("seed", range(20))
def test_the_knapsack_finds_the_best_choice(seed):
    rng, rows = np.random.default_rng(seed), np.arange(5)
    sizes, noise = rng.integers(1, 30, (5, 3)), rng.exponential(size=(5, 3))
    budget = sizes[rows, rng.integers(3, size=5)].sum()
    fitting = [c for c in itertools.product(range(3), repeat=5) if sizes[rows, c].sum() <= budget]
    assert tuple(knapsack(sizes, noise, budget)) == min(fitting, key=lambda c: noise[rows, c].sum())
