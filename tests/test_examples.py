"""The examples, on real data."""

import os
import pathlib
import re

import pytest
from huggingface_hub import hf_hub_download

from examples import datasets, demo, resnet18


def accuracies(printed):
    """Of the float model, and then of each int8 form."""
    return [float(percent) for percent in re.findall(r"(\d+\.\d\d)%", printed)]


def test_the_demo_on_digits(tmp_path, capsys):
    assert demo.run(datasets.digits(), 300, 100, tmp_path) == 0
    in_float, *in_int8 = accuracies(capsys.readouterr().out)
    assert min(in_int8) > in_float - 1 > 96
    assert {file.name for file in tmp_path.iterdir()} >= {"net.tflite", "net.safetensors"}


def test_the_demo_on_fashion_mnist(tmp_path, capsys):
    folder = pathlib.Path(os.environ.get("QJAX_FASHION_MNIST", "absent"))
    if not folder.is_dir():
        pytest.skip("QJAX_FASHION_MNIST does not name a folder with Fashion-MNIST")
    data = datasets.fashion_mnist(folder)
    data = data._replace(test_images=data.test_images[:1500], test_labels=data.test_labels[:1500])
    assert demo.run(data, 500, 100, tmp_path) == 0
    printed = capsys.readouterr().out
    in_float, *in_int8 = accuracies(printed)
    assert "0 of 15,000" in printed
    assert min(in_int8) > in_float - 0.5 > 85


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
