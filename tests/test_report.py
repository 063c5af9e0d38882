"""The report's figures, against NumPy and against models that are wrapped for one layer."""

import dataclasses
import html.parser
import io
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rich.console
from flax import linen as nn
from flax import nnx

import qjax
from tests.xla.support import STATIC, W8A8, flat, recipe

W4 = {"weights": {"format": "int4"}}
HOSTILE = "[bold]<img src=x onerror=f()>&\x1b[2J"


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def snr(reference, result):
    reference, result = flat(reference), flat(result)
    return pytest.approx(
        10 * np.log10((reference**2).sum() / ((reference - result) ** 2).sum()), abs=0.02
    )


def by_column(w, top):
    scale = np.abs(w).max(0) / top
    return np.rint(w / scale) * scale


class Mlp(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.norm = nnx.Linear(8, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs)
        self.dropout, self.last = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(16, 4, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(nnx.relu(self.norm(self.first(x)))))

    def encode(self, x, *, gain):
        return self.first(x) * gain


def evaluating(model):
    model = nnx.clone(model)
    model.eval()
    return model


def dense(params, x):
    return x @ params["w"]


def report_on(function, rules, params, batch):
    return qjax.report(qjax.transform(function, recipe(*rules)), batch, params=params)


X = normal(32, 8)


def test_effects_are_those_of_a_recipe_for_each_layer_and_no_state_changes():
    model, in_float = Mlp(), evaluating(Mlp())(X)
    wrapped = qjax.wrap(model, recipe(W8A8 | W4), X)
    before = jax.tree.map(jnp.copy, nnx.to_pure_dict(nnx.state(wrapped)))
    report = qjax.report(wrapped, X)
    assert jax.tree.all(jax.tree.map(jnp.array_equal, before, nnx.to_pure_dict(nnx.state(wrapped))))
    assert not wrapped.dropout.deterministic
    assert report.output_snr_db == snr(in_float, evaluating(wrapped)(X))
    assert [layer.name for layer in report.layers] == ["first", "last"]
    for layer in report.layers:
        alone = qjax.wrap(model, recipe(W8A8 | W4 | {"match": layer.name}), X)
        assert layer.alone_snr_db == snr(in_float, evaluating(alone)(X))
    floats = 4 * (16 + 4 * 16 + 4)
    assert report.bytes_before == floats + 4 * (8 * 16 + 16 * 4)
    assert report.bytes_after == floats + (8 * 16 + 16 * 4) // 2 + 4 * (16 + 4)
    other = qjax.report(wrapped, qjax.Arguments(X, gain=2.0), method="encode")
    assert [layer.name for layer in other.layers] == ["first"]


def test_static_figures_match_numpy_and_count_non_finite_values():
    params, x = {"w": normal(8, 4)}, 2 * X
    x[0, :3] = np.nan, np.inf, -3e38
    function = qjax.transform(dense, recipe(STATIC))
    with pytest.raises(qjax.NotCalibratedError):
        qjax.report(function, x, params=params)
    report = qjax.report(function, x, params=params, state=function.calibrate(params, [X]))
    (layer,), data, top = report.layers, x.ravel()[3:], np.abs(X).max()
    inputs, weights = (tensor.figures for tensor in layer.tensors)
    steps = data / (top / 127)
    assert layer.clipped == inputs.clipped == pytest.approx(np.mean(np.abs(steps) > 127.5))
    assert inputs.clipped > 0.01
    assert inputs.range == pytest.approx((-top, top))
    assert inputs.snr_db == snr(data, np.clip(np.rint(steps), -127, 127) * top / 127)
    edges = np.linspace(-127.5 * 1.5, 127.5 * 1.5, 49)
    assert list(inputs.histogram) == list(np.histogram(np.clip(steps, -191, 191), edges)[0])
    assert (weights.snr_db, weights.clipped) == (snr(params["w"], by_column(params["w"], 127)), 0)
    assert layer.non_finite == 2
    assert "2 in its input" in str(report)
    assert math.isfinite(report.output_snr_db)
    assert layer.bytes_after == 8 * 4 + 4 * 4 + 4


@pytest.mark.parametrize(
    ("format", "edge"), [("e4m3", 464 / 448), ("e2m1", 7 / 6), ("int4", 7.5 / 7)]
)
def test_clipping_starts_half_a_step_past_the_range(format, edge):
    function = qjax.transform(dense, recipe({"activations": {"format": format, "static": True}}))
    params, x = {"w": normal(4, 2)}, np.float32([[0, 0.999, 1.001, -1.001]]) * edge
    state = function.calibrate(params, [np.ones_like(x)])
    assert qjax.report(function, x, params=params, state=state).layers[0].clipped == 0.5


def test_stacked_layers_are_measured_one_by_one():
    def stacked(params, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["w"])[0]

    def outputs(weights):
        xs = [X]
        for w in weights:
            xs.append(np.tanh(xs[-1] @ w))
        return xs

    w = normal(3, 8, 8) / 3
    rounded = [by_column(each, 7) for each in w]
    report = report_on(stacked, [W4], {"w": w}, X)
    assert [layer.name for layer in report.layers] == ["w[0]", "w[1]", "w[2]"]
    for i, layer in enumerate(report.layers):
        alone, x = outputs([*w[:i], rounded[i], *w[i + 1 :]]), outputs(rounded)[i]
        assert layer.alone_snr_db == snr(outputs(w)[-1], alone[-1])
        assert layer.snr_db == snr(x @ w[i], x @ rounded[i])
        assert (layer.bytes_before, layer.bytes_after) == (256, 32 + 32)


def test_figures_add_up_over_loops_and_skip_branches_that_are_not_taken():
    def looping(params, x):
        x = jax.lax.while_loop(
            lambda s: s[0] < 3, lambda s: (s[0] + 1, jnp.tanh(s[1] @ params["loop"])), (0, x)
        )[1]
        return jax.lax.cond(x.max() > 2, lambda: x @ params["never"], lambda: x)

    report = report_on(looping, [W8A8], {"loop": normal(8, 8), "never": normal(8, 8)}, X)
    assert sum(report.layer("loop").tensors[0].figures.histogram) == 3 * X.size
    never = report.layer("never")
    assert (never.snr_db, never.clipped, never.alone_snr_db) == (None, None, math.inf)
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert [layer["alone_snr_db"] for layer in data["layers"]] == [report.output_snr_db, "inf"]
    with pytest.raises(ValueError, match="loop"):
        report.layer("lop")


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("mapped", [False, True], ids=["explicit", "shard_map"])
def test_a_sharded_batch_gives_the_figures_of_one_device(mapped):
    params, mesh = (
        {"w": normal(8, 4)},
        jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Explicit,)),
    )
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P("data")}
    function = jax.shard_map(dense, mesh=mesh, **specs) if mapped else dense
    with jax.set_mesh(mesh):
        (layer,) = report_on(function, [W8A8], params, jax.device_put(X, jax.P("data"))).layers
    expected = snr(X @ params["w"], by_column(X.T, 127).T @ by_column(params["w"], 127))
    assert layer.snr_db == expected
    assert layer.alone_snr_db == expected
    assert sum(layer.tensors[0].figures.histogram) == X.size


def tied(params, tokens):
    return params["table"][tokens] @ params["table"].T


@pytest.mark.parametrize(
    ("rules", "after"),
    [
        ([W4 | {"ops": ["dense", "tied"]}], 320 + 10 * 4),
        ([{"weights": {"format": "uint4", "block_size": 16}}], 320 + 40 * 4 + 40 // 2),
        ([{"weights": {"format": "mxfp4"}}], 320 + 20),
        ([{"ops": "embedding"}, W4 | {"ops": ["dense", "tied"]}], 2560 + 320 + 10 * 4),
    ],
    ids=["channels", "zero points", "mx", "one use in float"],
)
def test_a_shared_weight_is_counted_once_in_each_form(rules, after):
    report = report_on(tied, rules, {"table": normal(10, 64)}, np.arange(6))
    assert (report.bytes_before, report.bytes_after) == (2560, after)


def test_each_float_op_has_its_reason():
    def mixed(params, x):
        y = x @ params["a"] @ params["b"] @ params["c"]
        return y @ y.T, x.astype(jnp.int32) @ params["whole"]

    params = dict.fromkeys("abc", normal(8, 8)) | {"whole": np.ones((8, 2), np.int32)}
    report = report_on(mixed, [{"match": "b"}, W4 | {"match": "c"}], params, X)
    assert {op.name: op.reason for op in report.float_ops} == {
        "a": "no rule of the recipe matches it",
        "b": "rules[0] (match: 'b') leaves it in float",
        "c/matmul": "it has no weights, and rules[1] (match: 'c') quantizes only weights",
        "whole": "its operands are not real floats",
    }
    assert all(op.reason in str(report) for op in report.float_ops)


def test_more_layers_take_no_more_compilations(caplog):
    def chain(params, x):
        for w in params:
            x = x @ w
        return x

    def compilations(depth):
        caplog.clear()
        with jax.log_compiles():
            report_on(chain, [W4], [normal(8, 8)] * depth, X)
        return sum("Finished XLA compilation" in line for line in caplog.messages)

    compilations(1)
    assert compilations(2) == compilations(5) == 1


def test_linen():
    model = nn.Dense(4)
    variables, wrapped = model.init(jax.random.key(0), X), qjax.linen.wrap(model, recipe(STATIC))
    calibrated = qjax.linen.calibrate(wrapped, variables, [X])
    report = qjax.linen.report(wrapped, calibrated, X)
    assert report.output_snr_db == snr(model.apply(variables, X), wrapped.apply(calibrated, X))
    assert report.bytes_before == 4 * (8 * 4 + 4)


@pytest.fixture(scope="module")
def integer_mlp():
    rules = [W4 | {"match": "first"}, {}]
    wrapped = qjax.wrap(Mlp(), qjax.Recipe(rules=rules), X)
    qjax.calibrate(wrapped, [X / 2])
    return wrapped, qjax.convert(wrapped), qjax.report(wrapped, X)


def test_integer_figures_are_those_of_the_converted_model(integer_mlp):
    (_, converted, report), model = integer_mlp, evaluating(Mlp())
    numbers = converted.constants

    def steps(name, x):
        return np.rint(x / numbers[f"{name}:scale"]) + numbers[f"{name}:zero_point"]

    def rounded(name, x):
        codes = np.clip(steps(name, x), -128, 127)
        return ((codes - numbers[f"{name}:zero_point"]) * numbers[f"{name}:scale"]).astype("f4")

    assert report.output_snr_db == snr(model(X), converted(X))
    assert report.layer("input").alone_snr_db == snr(model(X), model(rounded("input", X)))
    assert report.layer("input").clipped == np.mean(np.abs(steps("input", X) + 0.5) > 128) > 0

    weights = numbers["last:weights"] * numbers["last:weight_scale"]
    hidden = rounded("first", np.asarray(nnx.relu(model.norm(model.first(X)))))
    last = report.layer("last")
    assert last.alone_snr_db == snr(model(X), rounded("last", hidden @ weights))
    assert last.tensors[0].figures.snr_db == snr(model.last.kernel[...], weights)

    first = report.layer("first")
    assert [tensor.format for tensor in first.tensors] == ["int4", "int8"]
    assert (first.bytes_before, first.bytes_after) == (4 * (128 + 5 * 16), 64 + 2 * 4 * 16 + 5)
    assert report.bytes_before == sum(layer.bytes_before for layer in report.layers)


def test_the_printed_table_counts_the_ops_that_only_move_codes(integer_mlp):
    report = integer_mlp[2]
    moved = qjax.reporting.Layer(
        "flatten", "reshape", (qjax.reporting.Tensor("output", "int8"),), 0, 0
    )
    text = str(dataclasses.replace(report, layers=(*report.layers, moved)))
    assert "flatten" not in text
    assert "are not listed: 1." in " ".join(text.split())


def test_a_converted_model_lists_what_no_format_guarantees(integer_mlp, tmp_path):
    _, converted, measured = integer_mlp
    report = qjax.report(converted)
    assert [(x.name, x.bytes_after) for x in report.layers] == [
        (x.name, x.bytes_after) for x in measured.layers
    ]
    assert report.inexact == {suffix: {} for suffix in qjax.files.WRITABLE}

    graph = converted.graph
    last = graph.nodes[-1]
    doubled = dataclasses.replace(last, op=dataclasses.replace(last.op, rounding="double"))
    graph = dataclasses.replace(graph, nodes=(*graph.nodes[:-1], doubled))
    report = qjax.report(dataclasses.replace(converted, graph=graph))
    assert list(report.inexact[".tflite"]) == ["last"]
    report.save(tmp_path / "imported.html")
    for shown in (str(report), (tmp_path / "imported.html").read_text("utf-8")):
        assert report.inexact[".tflite"]["last"] in shown


def test_names_are_shown_as_text_and_the_page_stands_alone(tmp_path):
    names = [HOSTILE, "block/" * 10, "x" * 300, HOSTILE + "float"]
    report = report_on(
        lambda params, x: sum(x @ w for w in params.values()),
        [{"match": "*float"}, W8A8],
        dict.fromkeys(names, normal(8, 4)),
        X,
    )
    shown, console = HOSTILE.replace("\x1b", r"\x1b"), rich.console.Console(file=io.StringIO())
    console.print(report, soft_wrap=True)
    assert console.file.getvalue() == f"{report}\n"
    assert shown in str(report)
    assert names[1] in str(report)
    assert max(map(len, str(report).splitlines())) <= 100

    report.save(tmp_path / "report.html")
    for page, plots in ((report._repr_html_(), 0), ((tmp_path / "report.html").read_text(), 6)):
        parser, tags, texts = html.parser.HTMLParser(), [], []
        parser.handle_starttag = lambda tag, attrs, tags=tags: tags.append((tag, dict(attrs)))
        parser.handle_data = texts.append
        parser.feed(page)
        assert {shown, shown + "float"} <= set(texts)
        assert sum(tag == "svg" for tag, _ in tags) == plots
        assert not {tag for tag, _ in tags} & {"img", "script", "link"}
        assert all(attributes.get("href", "#").startswith("#") for _, attributes in tags)


def test_bad_input_is_named(integer_mlp, tmp_path):
    wrapped, converted, report = integer_mlp
    for error, message, call in [
        (TypeError, "needs a batch", lambda: qjax.report(wrapped)),
        (TypeError, "takes no batch", lambda: qjax.report(converted, X)),
        (TypeError, "qjax.wrap returned", lambda: qjax.report(Mlp(), X)),
        (TypeError, "qjax.linen.report", lambda: qjax.report(nn.Dense(2), X)),
        (TypeError, "params=", lambda: qjax.report(qjax.transform(dense, "w8"), X)),
        (TypeError, "one batch, not a list", lambda: qjax.report(wrapped, [X])),
        (TypeError, "one batch, not a list", lambda: report_on(dense, [W4], {"w": X.T}, [X])),
        (ValueError, "empty batch", lambda: qjax.report(wrapped, X[:0])),
        (qjax.NotCalibratedError, "calibrate", lambda: qjax.report(qjax.wrap(Mlp(), "int8", X), X)),
        (ValueError, "to_dict", lambda: report.save(tmp_path / "report.json")),
        (FileNotFoundError, "does not exist", lambda: report.save(tmp_path / "no" / "a.html")),
    ]:
        with pytest.raises(error, match=message):
            call()
