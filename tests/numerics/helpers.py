"""Test data, and single-operator models for LiteRT."""

import json
from pathlib import Path

import numpy as np
import pytest


def vectors(name, section="cases"):
    return json.loads((Path(__file__).parents[1] / "vectors" / f"{name}.json").read_text())[section]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def near_ties(scale, codes=128):
    """The float32 values at and beside each point that is halfway between two codes."""
    ties = ((np.arange(-codes, codes) + 0.5) * np.asarray(scale)[..., None]).astype(np.float32)
    return np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)], -1)


def single_op_model(op, dtype, size, in_grid, out_grid, approximate=None):
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
    import flatbuffers

    def tensor(scale, zero_point):
        grid = schema.QuantizationParametersT(scale=[float(scale)], zeroPoint=[int(zero_point)])
        kind = getattr(schema.TensorType, dtype.upper())
        return schema.TensorT(shape=[1, size], type=kind, quantization=grid)

    number = getattr(schema.BuiltinOperator, op)
    operator = schema.OperatorT(inputs=[0], outputs=[1])
    if approximate is not None:
        operator.builtinOptionsType = schema.BuiltinOptions.GeluOptions
        operator.builtinOptions = schema.GeluOptionsT(approximate=approximate)
    tensors = [tensor(*in_grid), tensor(*out_grid)]
    tensors[0].name, tensors[1].name = "input", "output"
    model = schema.ModelT(
        version=3,
        operatorCodes=[
            schema.OperatorCodeT(deprecatedBuiltinCode=min(number, 127), builtinCode=number)
        ],
        subgraphs=[
            schema.SubGraphT(tensors=tensors, inputs=[0], outputs=[1], operators=[operator])
        ],
        buffers=[schema.BufferT()],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def run_litert(name, codes, in_grid, out_grid):
    """The reference kernel for the table `name`, on a vector of codes."""
    runtime = pytest.importorskip("ai_edge_litert.interpreter")
    op, approximate = {"gelu": ("GELU", False), "gelu_tanh": ("GELU", True)}.get(
        name, (name.upper(), None)
    )
    model = single_op_model(op, codes.dtype.name, codes.size, in_grid, out_grid, approximate)
    interpreter = runtime.Interpreter(
        model_content=model, experimental_op_resolver_type=runtime.OpResolverType.BUILTIN_REF
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, codes[None])
    interpreter.invoke()
    return interpreter.get_tensor(1)[0]
