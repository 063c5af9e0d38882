import pathlib

import pytest
from flax import nnx

import qjax
from tests.models.support import Net, calibrated, normal

TEXT = """\
version: 1
range_momentum: 0.999
rules:
  - match: body/*/1
    weights:
      format: int4
  - match: "*"
"""


def load(folder, contents):
    path = folder / "recipe.yaml"
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return qjax.Recipe.load(path)


def model():
    layers = [nnx.Linear(16, 16, rngs=nnx.Rngs(seed)) for seed in range(3)]
    return Net(lambda m, x: m.head(m.body(x)), body=nnx.Sequential(*layers[:2]), head=layers[2])


def test_the_preset_is_the_file_in_configs():
    file = pathlib.Path(__file__).parents[1] / "configs" / "int8.yaml"
    assert qjax.Recipe.load("int8") == qjax.Recipe.load("INT8") == qjax.Recipe.load(str(file))
    assert qjax.Recipe.load("int8").rule_for("any/layer", "dense").weights.format == "int8"


@pytest.mark.parametrize(
    ("pattern", "narrow"),
    [
        ("body/*/1", ["body/layers/1"]),
        ("body", ["body/layers/0", "body/layers/1"]),
        ("h*", ["head"]),
    ],
)
def test_the_first_matching_rule_decides(pattern, narrow, tmp_path):
    load(tmp_path, TEXT.replace("body/*/1", pattern))
    wrapped = calibrated(model(), normal(20, 16), recipe=tmp_path / "recipe.yaml")
    weights = {k: v for k, v in qjax.convert(wrapped).constants.items() if k.endswith(":weights")}
    assert [
        key.partition(":")[0] for key, codes in weights.items() if abs(codes).max() <= 7
    ] == narrow


@pytest.mark.parametrize(
    "contents",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("int4", "INT4"),
        TEXT.replace("0.999", "999e-3"),
        TEXT.replace("version: 1\n", "---\n# Café\n"),
        TEXT.replace("version: 1", "version: '1'"),
        TEXT.replace("  - match: body", "  - <<: {weights: {format: int2}}\n    match: body"),
    ],
)
def test_files_as_people_save_them(contents, tmp_path):
    assert load(tmp_path, contents) == load(tmp_path, TEXT)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (
            TEXT.replace("weights", "weigths"),
            r"rules\[0\]: Unknown key 'weigths'. Did you mean 'weights'",
        ),
        (TEXT.replace("rules", "Rules"), "Did you mean 'rules'"),
        (TEXT.replace("int4", "int9"), r"rules\[0\]: .*int2 to int8, not int9"),
        (TEXT.replace("\n      format:", ""), r"rules\[0\].weights: Expected a mapping.*format"),
        (TEXT.replace("0.999", "1.5"), "range_momentum: .* less than or equal to 1"),
        (TEXT.replace("0.999", ".nan"), "range_momentum"),
        (TEXT.replace("0.999", "yes"), "range_momentum"),
        (TEXT.replace("version: 1", "version: 2"), "reads recipes of version 1"),
        (TEXT + "range_momentum: 0.5\n", "'range_momentum' on line 8 is repeated"),
        (TEXT.replace('"*"', "*"), "line 7"),
        (TEXT.replace("    weights", "\tweights"), "line 5"),
        ("{target: xla, rules: [{ops: tied, weights: {}}]}", "'tied' follows .* dense"),
        ("1: 2", "Unknown key 1"),
        ("", "Expected a mapping"),
        ("version: 1", "rules: Field required"),
        ("rules: !!python/object/apply:os.getcwd []", "python/object"),
        ("# Café".encode("latin-1"), "utf-8|unacceptable character"),
        ("rules: " + "[" * 100_000, "nested more than 16"),
        ("#" * 2**21, "larger than"),
    ],
    ids=range(19),
)
def test_a_bad_file_is_refused_with_the_cause(contents, message, tmp_path):
    with pytest.raises(qjax.RecipeError, match=message) as raised:
        load(tmp_path, contents)
    assert "recipe.yaml" in str(raised.value)


def test_a_recipe_made_in_python_raises_the_same_errors():
    with pytest.raises(qjax.RecipeError, match=r"^rules\[0\]: Unknown key 'wieghts'. Did you"):
        qjax.Recipe(rules=[{"wieghts": {}}])


def test_aliases_that_multiply_are_refused_without_being_expanded(tmp_path):
    levels = [f"&a{i} [{', '.join([f'*a{i - 1}'] * 9)}]" for i in range(1, 30)]
    with pytest.raises(qjax.RecipeError, match="target"):
        load(tmp_path, f"rules: [&a0 [x], {', '.join(levels)}]\ntarget: *a29")


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("int-8", "Did you mean 'int8'"),
        ("absent.yaml", "No such file"),
        (8, "Expected a preset name"),
        (qjax.Recipe(rules=[{"match": "haed"}, {}]), "matches nothing.*Did you mean 'head'"),
        (qjax.Recipe(rules=[{}, {"match": "head"}]), "earlier rules take all"),
        (qjax.Recipe(rules=[{"match": "body"}]), "No rule matches the layer 'head'"),
    ],
)
def test_a_recipe_that_does_not_fit_is_refused(recipe, message):
    with pytest.raises(qjax.RecipeError, match=message):
        qjax.wrap(model(), recipe, normal(2, 16))
