"""The steps that every form of a norm shares: views, casts, reductions, and taking the norm's place."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from qpasses.ir import Builder, Program
from qpasses.passes.norms.reading import Norm, Size
from qpasses.tables import Table

aten = torch.ops.aten


@dataclass(frozen=True)
class Result:
    """A norm's output, and the statistics that its `native_` spelling also returns."""

    output: Node
    mean: Node | None = None
    rstd: Node | None = None


class NormBuilder:
    """Builds one norm's replacement. Calling it adds a node."""

    def __init__(self, program: Program, norm: Norm, table: Table) -> None:
        self.program, self.norm, self.table = program, norm, table
        self._builder = Builder(program, norm.node)
        meta = norm.node.meta
        self._marks = {key: meta[key] for key in meta if key.startswith("qpasses_")}
        self._custom = meta.get("custom")

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        node = self._builder.call(op, *args, **kwargs)
        node.meta.update(self._marks)
        if self._custom:
            node.meta["custom"] = dict(self._custom)
        return node

    def constant(self, tensor: Tensor) -> Node:
        return self._builder.constant(tensor, "norm")

    def mul(self, left: Node, right: Node | float | Tensor) -> Node:
        return self(aten.mul.Tensor, left, self._operand(right))

    def add(self, left: Node, right: Node | float | Tensor) -> Node:
        return self(aten.add.Tensor, left, self._operand(right))

    def sub(self, left: Node, right: Node) -> Node:
        return self(aten.sub.Tensor, left, right)

    def _operand(self, value: Node | float | Tensor) -> Node | float:
        if isinstance(value, float) and self.program.is_edge:  # The edge dialect takes no numbers here.
            value = torch.tensor(value, dtype=self.norm.compute_dtype)
        return self.constant(value) if isinstance(value, Tensor) else value

    # Statistics

    @property
    def _regroups(self) -> bool:
        """An instance norm over a symbolic number of channels has its groups already."""
        return isinstance(self.norm.groups, int)

    def grouped(self) -> Node:
        """The input, ready for `dims`. Channel groups are [batch, group, channel, position]."""
        norm = self.norm
        x = self.cast(norm.input, norm.compute_dtype)
        if not self._regroups:
            return x
        batch, channels, *positions = norm.shape
        channels = channels // norm.groups if isinstance(channels, int) else 1  # type: ignore[operator]
        if all(isinstance(size, int) for size in norm.shape[1:]):
            return self.view(x, [batch, norm.groups, channels, math.prod(positions)])  # type: ignore[list-item]
        return self.view(x, [batch, norm.groups, channels, -1])  # type: ignore[list-item]

    def dims(self, x: Node) -> list[int]:
        """What a statistic reduces, innermost first: NPUs sum along that one without a transpose."""
        shape = self.program.val(x).shape
        first = len(shape) - self.norm.trailing if self.norm.groups is None else 2
        dims = range(len(shape) - 1, first - 1, -1)
        return [dim for dim in dims if not statically_known_true(shape[dim] == 1)] or [dims[0]]

    def ungrouped(self, x: Node) -> Node:
        return self.view(x, self.norm.shape) if self._regroups else x

    def per_channel(self, vector: Node) -> Node:
        """A weight, a bias or a running statistic, ready to broadcast against the input."""
        vector = self.cast(vector, self.norm.compute_dtype)
        positions = len(self.norm.shape) - 2
        return self.view(vector, [-1] + [1] * positions) if self.norm.groups and positions else vector

    def affine(self, x: Node) -> Node:
        if self.norm.weight:
            x = self.mul(x, self.per_channel(self.norm.weight))
        return self.add(x, self.per_channel(self.norm.bias)) if self.norm.bias else x

    # Shapes, dtypes and strides

    def view(self, x: Node, shape: Sequence[Size]) -> Node:
        """Reshapes. Symbolic sizes are those of the input's dimension at the same position."""
        sizes: list[int | Node] = []
        # Arm's quantizer fails on a size that is a node, so the first unknown is left to the reshape.
        inferring = any(isinstance(size, int) and size <= 0 for size in shape)
        for dim, size in enumerate(shape):
            if isinstance(size, int):
                sizes.append(size)
            else:
                sizes.append(self._builder.size(self.norm.input, dim) if inferring else -1)
                inferring = True
        if self.program.is_edge:
            return self(aten.view_copy.default, self._laid_out(x, torch.contiguous_format), sizes)
        return self(aten.reshape.default, x, sizes)

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        if self.program.val(x).dtype == dtype:
            return x
        if self.program.is_edge:
            order = list(self.program.val(x).dim_order())
            return self(torch.ops.dim_order_ops._to_dim_order_copy.default, x, dtype=dtype, dim_order=order)
        return self(aten._to_copy.default, x, dtype=dtype)

    def _laid_out(self, x: Node, layout: torch.memory_format) -> Node:
        value = self.program.val(x)
        if _has_layout(value, layout):
            return x
        if not self.program.is_edge:
            return self(aten.clone.default, x, memory_format=layout)
        order = list(range(value.dim()))
        if layout != torch.contiguous_format:
            order.append(order.pop(1))
        return self(torch.ops.dim_order_ops._clone_dim_order.default, x, dim_order=order)

    # Replacement

    def replace(self, result: Result) -> None:
        """Hands the norm's users to `result`, and erases the norm."""
        node = self.norm.node
        expected = self.program.val(node)
        if isinstance(expected, Tensor):
            node.replace_all_uses_with(self._like(result.output, expected))
        else:
            parts = (
                [result.output, result.mean, result.rstd]
                if self.norm.centers
                else [result.output, result.rstd]
            )
            for user in [user for user in node.users if user.target is getitem]:
                index: int = user.args[1]  # type: ignore[assignment]
                if user.users and (part := parts[index]):
                    part = self.view(part, expected[index].shape) if index else part
                    user.replace_all_uses_with(self._like(part, expected[index]))
                node.graph.erase_node(user)
        self.program.erase(node)

    def _like(self, x: Node, expected: Tensor) -> Node:
        """Later `view`s were traced against the norm's strides, and fail on others."""
        x = self.cast(x, expected.dtype)
        for layout in (torch.contiguous_format, torch.channels_last, torch.channels_last_3d):
            if _has_layout(expected, layout):
                return self._laid_out(x, layout)
        return x


def _has_layout(value: Tensor, layout: torch.memory_format) -> bool:
    return bool(torch._prims_common.is_contiguous_for_memory_format_or_false(value, memory_format=layout))
