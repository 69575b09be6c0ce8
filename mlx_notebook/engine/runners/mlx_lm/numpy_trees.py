"""Turning nested MLX arrays and plain values into named NumPy arrays, and back."""

import json
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_notebook.engine.kv.row_cache import Arrays

STRUCTURE = "structure"  # the array that holds the nesting and the plain values, as JSON


def to_arrays(tree: Any) -> Arrays:
    """Copy a tree out of MLX. Raises TypeError if it holds an object that `from_arrays` could not rebuild."""
    leaves: dict[str, mx.array] = {}

    def describe(node: Any) -> list[Any]:
        if isinstance(node, mx.array):
            # NumPy has no bfloat16, so those numbers travel as their bits.
            is_bfloat16, name = node.dtype == mx.bfloat16, str(len(leaves))
            leaves[name] = node.view(mx.uint16) if is_bfloat16 else node
            return ["bfloat16" if is_bfloat16 else "array", name]
        if type(node) in (list, tuple):
            return [type(node).__name__, list(map(describe, node))]
        if type(node) is dict:
            return ["dict", list(map(describe, node.items()))]
        if node is None or type(node) in (bool, int, float, str):
            return ["value", node]
        raise TypeError(f"a cache holds a {type(node).__name__}, which cannot be written as arrays")

    structure = json.dumps(describe(tree)).encode()
    mx.eval(leaves)  # Converting each in turn would wait for the device each time.
    return {name: np.array(leaf) for name, leaf in leaves.items()} | {STRUCTURE: np.frombuffer(structure, np.uint8)}


def from_arrays(arrays: Arrays) -> Any:
    def build(node: list[Any]) -> Any:
        kind, content = node
        if kind == "value":
            return content
        if kind == "array":
            return mx.array(arrays[content])
        if kind == "bfloat16":
            return mx.array(arrays[content]).view(mx.bfloat16)
        return {"list": list, "tuple": tuple, "dict": dict}[kind](map(build, content))

    return build(json.loads(arrays[STRUCTURE].tobytes()))
