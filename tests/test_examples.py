"""The examples, on real data."""

import os
import pathlib
import re

import pytest
from huggingface_hub import hf_hub_download

from examples import datasets, demo, resnet18


def test_the_demo(tmp_path, capsys):
    """On Fashion-MNIST if QJAX_FASHION_MNIST names it, and otherwise on the digits."""
    if (folder := pathlib.Path(os.environ.get("QJAX_FASHION_MNIST", "absent"))).is_dir():
        data, steps, least, slack = datasets.fashion_mnist(folder), (250, 40), 83, 0.5
    else:
        data, steps, least, slack = datasets.digits(), (300, 100), 96, 1
    data = data._replace(test_images=data.test_images[:1000], test_labels=data.test_labels[:1000])
    assert demo.run(data, *steps, tmp_path) == 0
    printed = capsys.readouterr().out
    in_float, *in_int8 = map(float, re.findall(r"(\d+\.\d\d)%", printed))
    assert f" 0 of {10 * len(data.test_labels):,}" in printed
    assert min(in_int8) > in_float - slack > least
    assert {file.name for file in tmp_path.iterdir()} >= {"net.tflite", "net.safetensors"}


def test_the_published_resnet18(tmp_path, capsys):
    try:
        file = hf_hub_download(resnet18.REPOSITORY, "model.safetensors")
    except OSError as error:
        pytest.skip(f"cannot download {resnet18.REPOSITORY}: {error}")
    model, images = resnet18.pretrained(file), resnet18.photographs(3, seed=1)
    _, cat, coffee = model(images).argmax(-1)
    assert 281 <= cat <= 285
    assert coffee in (967, 968)  # Espresso, cup.
    assert resnet18.run(model, resnet18.photographs(12, seed=0), images, tmp_path) == 0
    assert float(re.search(r"correlate at (\d\.\d+)", capsys.readouterr().out)[1]) > 0.98
