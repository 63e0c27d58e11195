"""A sketch as the Python that makes it again, bit for bit."""

from collections.abc import Mapping, Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

_HEADER = """\
from operator import getitem

import torch
from qpasses.testing import Sketch

aten, qd = torch.ops.aten, torch.ops.quantized_decomposed
"""
_SHORT = {"aten": "aten", "quantized_decomposed": "qd"}


def write(
    form: str, custom: Any, values: Sequence[Any], outputs: Sequence[Any], writes: Mapping[Any, Any]
) -> str:
    lines = [f"{value} = sketch.{value.method}({_arguments(value.args, value.kwargs)})" for value in values]
    ending = _arguments(outputs, {"writes": writes} if writes else {})
    return "\n".join(
        [
            _HEADER + f"sketch = Sketch({_arguments([form], {'custom': custom} if custom else {})})",
            *lines,
            f"example = sketch.finish({ending})",
            "program, inputs = example.program, example.inputs\n",
        ]
    )


def _arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    return ", ".join([*map(_literal, args), *(f"{name}={_literal(v)}" for name, v in kwargs.items())])


def _literal(value: Any) -> str:
    if isinstance(value, OpOverload):
        return f"{_SHORT.get(value.namespace, f'torch.ops.{value.namespace}')}.{value.__name__}"
    if not isinstance(value, Tensor):
        return "getitem" if value is getitem else repr(value)
    # NumPy prints the fewest digits that give the same float32.
    numbers = value.float().numpy().astype(str).astype(float) if value.dtype == torch.float32 else value
    dtype = "" if value.dtype == torch.float32 else f", dtype={value.dtype}"
    channels_last = not value.is_contiguous() and value.is_contiguous(memory_format=torch.channels_last)
    layout = ".to(memory_format=torch.channels_last)" if channels_last else ""
    return f"torch.tensor({numbers.tolist()}{dtype}){layout}"
