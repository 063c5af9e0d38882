"""Recipes for XLA, and a look at what reaches the products of a lowered program."""

import re

import jax
import numpy as np

import qjax

W8A8 = {"weights": {"format": "int8"}, "activations": {"format": "int8"}}
STATIC = {"weights": {"format": "int8"}, "activations": {"format": "int8", "static": True}}


def recipe(*rules, **fields):
    return qjax.Recipe(target="xla", rules=rules, **fields)


def operands_of_products(function, *args):
    """For each matmul or convolution of the lowered program: how many operands were rounded.

    An operand counts if a rounding leads to it through casts, scalings and moves alone.
    """
    counts = []

    def visit(block, rounded, functions):
        for op in block.operations:
            name, inputs = op.operation.name, [value in rounded for value in op.operands]
            if re.search("dot_general|convolution|ragged_dot", name):
                counts.append(sum(inputs[:2]))
            elif name == "func.call":
                body = functions[op.attributes["callee"].value].regions[0].blocks[0]
                inner = visit(
                    body, {a for a, r in zip(body.arguments, inputs, strict=True) if r}, functions
                )
                rounded |= {value for value, r in zip(op.results, inner, strict=True) if r}
            elif name.endswith("return"):
                return inputs
            else:
                blocks = [inner for region in op.regions for inner in region.blocks]
                ends = [visit(inner, set(rounded), functions) for inner in blocks]
                if name == "stablehlo.case":
                    rounded |= {v for v, *r in zip(op.results, *ends, strict=True) if all(r)}
                elif "round" in name or (any(inputs) and re.search(_PASSING, name)):
                    rounded |= set(op.results)
        return []

    module = jax.jit(function).lower(*args).compiler_ir()
    functions = {op.name.value: op for op in module.body if op.operation.name == "func.func"}
    visit(functions["main"].regions[0].blocks[0], set(), functions)
    return counts


_PASSING = (
    "convert|multiply|m..imum|clamp|reshape|transpose|select|broadcast|slice|pad|sharding|barrier"
)


def flat(tree):
    return np.concatenate([np.ravel(x).astype(np.float64) for x in jax.tree.leaves(tree)])
