"""For a Python that has torch, transformers and compressed-tensors.

`with_torch.py fixture FILE` has that library pack one matrix in each scheme.
`with_torch.py make FOLDER` saves a tiny Llama, and `with_torch.py load FOLDER...` loads quantized
copies with Transformers and saves what it computes beside each.
"""

import json
import sys

import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file

SCHEMES = {"w4": "W4A16_ASYM", "w8": "W8A16", "int8-dynamic": "W8A8", "mxfp4": "MXFP4A16"}


def fixture(path):
    weight = torch.randn(10, 256)
    tensors, schemes = {"weight": weight}, {}
    for preset, name in SCHEMES.items():
        scheme = preset_name_to_scheme(name, ["Linear"])
        if preset == "w8":
            scheme.weights = preset_name_to_scheme("W8A8", ["Linear"]).weights
        groups = weight.reshape(10, -1, scheme.weights.group_size or 256)
        scale, zero_point = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
        # The scales are the writer's to choose, and qjax's symmetric ones are not the library's.
        if preset == "mxfp4":
            scale = 2 ** (groups.abs().amax(2).log2().floor() - 2)
        elif scheme.weights.symmetric:
            scale = groups.abs().amax(2) / 127
        format = infer_module_format(torch.nn.Linear, scheme).value
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}
        stored = BaseCompressor.get_value_from_registry(format).compress(state, scheme)
        tensors |= {f"{preset}/layer.{key}": x.contiguous() for key, x in stored.items()}
        schemes[preset] = json.loads(scheme.model_dump_json()) | {"format": format}
    save_file(tensors, path, {"schemes": json.dumps(schemes)})


def make(folder):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=50, num_hidden_layers=2, tie_word_embeddings=True, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder, max_shard_size="500KB")
    load(folder)


def load(*folders):
    for folder in folders:
        model, info = transformers.AutoModelForCausalLM.from_pretrained(
            folder, output_loading_info=True
        )
        assert not any(info.values()), info
        with torch.no_grad():
            logits = model(torch.arange(20)[None]).logits
            identity = torch.eye(256, dtype=model.dtype)
            weight = model.model.layers[1].mlp.down_proj(identity).T.contiguous()
        save_file({"logits": logits.float(), "weight": weight.float()}, f"{folder}.safetensors")


if __name__ == "__main__":
    torch.manual_seed(0)
    {"fixture": fixture, "make": make, "load": load}[sys.argv[1]](*sys.argv[2:])
