"""Every spelling of a group, layer, RMS or instance norm, read into one value."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch.fx import Node

from qpasses.errors import QPassesError
from qpasses.ir import Program, aten_op, bind

aten = torch.ops.aten

Kind = Literal["group_norm", "layer_norm", "rms_norm", "instance_norm"]
Size = int | torch.SymInt

_KINDS: dict[object, Kind] = {
    aten.group_norm.default: "group_norm",
    aten.native_group_norm.default: "group_norm",
    aten.layer_norm.default: "layer_norm",
    aten.native_layer_norm.default: "layer_norm",
    aten.rms_norm.default: "rms_norm",
    aten._fused_rms_norm.default: "rms_norm",
    aten.instance_norm.default: "instance_norm",
    # What to_edge makes of an instance norm, after folding the batch into the channels.
    aten._native_batch_norm_legit.no_stats: "instance_norm",
}


@dataclass(frozen=True)
class Norm:
    """`(input - mean) / sqrt(variance + eps) * weight + bias`, where an RMS norm's mean is zero."""

    node: Node
    kind: Kind
    input: Node
    shape: tuple[Size, ...]
    dtype: torch.dtype
    weight: Node | None
    bias: Node | None
    eps: float | torch.Tensor
    """One number, or one per group."""
    groups: Size | None
    """How many runs of channels have statistics of their own. None for a norm over trailing dimensions."""
    trailing: int
    """How many of the last dimensions a group spans, in whole or in part."""
    running: tuple[Node, Node] | None = None
    """A stored mean and variance per channel, used instead of the input's."""

    @property
    def centers(self) -> bool:
        return self.kind != "rms_norm"

    @property
    def count(self) -> int | None:
        """The number of values behind each statistic, or None if it is symbolic or zero."""
        if self.kind == "instance_norm":
            count = math.prod(self.shape[2:])
        else:
            count = math.prod(self.shape[-self.trailing :]) // (self.groups or 1)
        return count if isinstance(count, int) and count else None

    @property
    def returns_statistics(self) -> bool:
        several = len(self.node.target._schema.returns) > 1  # type: ignore[union-attr]
        return several and any(user.args[1:] != (0,) and user.users for user in self.node.users)

    @property
    def compute_dtype(self) -> torch.dtype:
        """Half precision is too narrow for a variance."""
        return torch.promote_types(self.dtype, torch.float32)


def kind_of(program: Program, node: Node) -> Kind | None:
    """Which norm a node is, if any."""
    op = aten_op(node.target)
    if op is aten._native_batch_norm_legit.no_stats:
        batch = program.val(program.input_of(node)).shape[0]
        if not isinstance(batch, int) or batch != 1:
            return None
    return _KINDS.get(op)


def read_norm(program: Program, node: Node, kind: Kind) -> Norm:
    given = bind(node)
    value = program.val(given["input"])
    groups = given.get("num_groups", given.get("group"))
    if isinstance(groups, Node):
        raise QPassesError(f"Norm {node.name!r} has a group count that is not a constant. Make it an int.")
    eps = given["eps"]
    return Norm(
        node,
        kind,
        given["input"],
        tuple(value.shape),
        value.dtype,
        given["weight"],
        given.get("bias"),
        torch.finfo(torch.promote_types(value.dtype, torch.float32)).eps if eps is None else eps,
        groups=value.shape[1] if kind == "instance_norm" else groups,
        trailing=len(given["normalized_shape"]) if "normalized_shape" in given else value.dim() - 1,
        running=_running_statistics(node),
    )


def _running_statistics(node: Node) -> tuple[Node, Node] | None:
    given = bind(node)
    if given.get("running_mean") is None:
        return None
    if given["use_input_stats"]:
        raise QPassesError(
            f"Instance norm {node.name!r} updates its running statistics, as in training. "
            "Call model.eval() before exporting."
        )
    return given["running_mean"], given["running_var"]
