"""The Q/DQ op registry: one row per family, holding its Q, its DQ and how it lays out its scales."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, Self

import torch
import torch.ao.quantization.fx._decomposed
import torchao.quantization.quant_primitives  # noqa: F401  (these two register the ops)
from torch import Tensor
from torch.fx import Node

from qpasses.errors import QPassesError
from qpasses.ir.encoding import Block, Encoding, dtype_range
from qpasses.ir.ops import aten_op, defaults, edge_op, is_edge

Shape = Sequence[Any]
Roles = Mapping[str, Any]


def _whole(roles: Roles, shape: Shape) -> Block:
    return (None,) * len(shape)


def _channels(roles: Roles, shape: Shape) -> Block:
    if not -len(shape) <= roles["axis"] < len(shape):
        raise QPassesError(f"Axis {roles['axis']} is outside shape {list(shape)}. Name a dimension of it.")
    return tuple(1 if dim == roles["axis"] % len(shape) else None for dim in range(len(shape)))


def _tokens(roles: Roles, shape: Shape) -> Block:
    return *(1,) * (len(shape) - 1), None


def _groups(roles: Roles, shape: Shape) -> Block:
    return *(1,) * (len(shape) - 1), min(roles["group_size"], int(shape[-1]))


def _blocks(roles: Roles, shape: Shape) -> Block:
    return tuple(roles["block_size"])


def _broadcast(roles: Roles, shape: Shape) -> Block:
    grid = (1,) * (len(shape) - roles["scale"].dim()) + tuple(roles["scale"].shape)
    return tuple(
        None if n == 1 else int(size) // n for n, size in zip(grid[::-1], shape[::-1], strict=False)
    )[::-1]


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    quantize: Any
    dequantize: Any
    block: Callable[[Roles, Shape], Block]
    """Which elements share a scale, given the op's arguments and its input's shape."""
    granularities: tuple[str, ...]
    """What `Conversion.spell` can write in this family."""
    rounds_after_zero_point: bool = False


_qd, _ao = torch.ops.quantized_decomposed, torch.ops.torchao
_ANY = ("tensor", "channel", "token", "group", "block")


def _decomposed(name: str) -> tuple[str, Any, Any]:
    packet, _, overload = name.partition(".")
    ops = (
        getattr(getattr(_qd, f"{verb}_{packet}"), overload or "default")
        for verb in ("quantize", "dequantize")
    )
    return name, next(ops), next(ops)


FAMILIES: Mapping[str, Family] = {
    family.name: family
    for family in (
        Family(*_decomposed("per_tensor"), _whole, ("tensor",)),
        Family(*_decomposed("per_tensor.tensor"), _whole, ("tensor",)),
        Family(*_decomposed("per_tensor.tensor2"), _whole, ("tensor",)),
        Family(*_decomposed("per_channel"), _channels, ("channel",)),
        Family(*_decomposed("per_token"), _tokens, ("channel", "token"), rounds_after_zero_point=True),
        Family(
            *_decomposed("per_channel_group"), _groups, ("channel", "group"), rounds_after_zero_point=True
        ),
        Family("affine", _ao.quantize_affine.default, _ao.dequantize_affine.default, _blocks, _ANY),
        Family(
            "float8",
            _ao.quantize_affine_float8_non_decomposed.default,
            _ao.dequantize_affine_float8_non_decomposed.default,
            _broadcast,
            (),
        ),
    )
}

_ROWS = {
    dialect(op): (family, op is family.quantize)
    for family in FAMILIES.values()
    for op in (family.quantize, family.dequantize)
    for dialect in (aten_op, edge_op)
}


def qdq_row(op: Any) -> tuple[Family, bool] | None:
    """For a Q or DQ op of either dialect, its family and whether it quantizes."""
    return _ROWS.get(op)


def is_quantize(node: Node) -> bool:
    return node.target in _ROWS and _ROWS[node.target][1]


def is_dequantize(node: Node) -> bool:
    return node.target in _ROWS and not _ROWS[node.target][1]


@cache
def _roles(op: Any) -> dict[str, str]:
    """The role of each argument after the input. The families give one role several names."""
    roles = {
        "scales": "scale",
        "zero_points": "zero_point",
        "input_dtype": "dtype",
        "float8_dtype": "dtype",
        "out_dtype": "float_dtype",
        "output_dtype": "dtype" if _ROWS[op][1] else "float_dtype",
    }
    return {name: roles.get(name, name) for name in list(defaults(op))[1:]}


_recent = lru_cache(maxsize=8)(Encoding)  # A DQ mostly follows its Q, and can share its encoding.


@dataclass(frozen=True, eq=False)
class Conversion:
    """A Q or DQ with constant parameters: what it means, and how it was spelled."""

    op: Any
    arguments: Mapping[str, Any]
    """By schema name, without the input. Tensors are real."""
    encoding: Encoding
    quantizes: bool = field(init=False)

    def __post_init__(self) -> None:
        vars(self)["quantizes"] = _ROWS[self.op][1]

    @property
    def family(self) -> Family:
        return _ROWS[self.op][0]

    @property
    def roles(self) -> Roles:
        return {role: self.arguments[name] for name, role in _roles(self.op).items()}

    @classmethod
    def read(cls, op: Any, arguments: Mapping[str, Any], shape: Shape, input_dtype: torch.dtype) -> Self:
        family, quantizes = _ROWS[op]
        roles = {role: arguments[name] for name, role in _roles(op).items()}
        dtype = roles.get("dtype", input_dtype)
        least, greatest = dtype_range(dtype)
        least = least if roles.get("quant_min") is None else int(roles["quant_min"])
        greatest = greatest if roles.get("quant_max") is None else int(roles["quant_max"])
        float_dtype = input_dtype if quantizes else roles["float_dtype"] or torch.float32
        scale, zero_point = roles["scale"], roles.get("zero_point")
        if not isinstance(scale, Tensor):
            return cls(op, arguments, _recent(dtype, least, greatest, scale, zero_point, (), float_dtype))
        block = family.block(roles, shape)
        scale = _per_block(scale, block, shape)
        zero_point = (
            _per_block(zero_point, block, shape) if zero_point is not None and zero_point.numel() else 0
        )
        return cls(op, arguments, Encoding(dtype, least, greatest, scale, zero_point, block, float_dtype))

    @classmethod
    def spell(
        cls, op: Any, encoding: Encoding, shape: Shape, scale_dtype: torch.dtype | None = None
    ) -> Self | None:
        """`op` with the arguments that mean `encoding`, or None if it has none. Rounding may differ."""
        family = _ROWS[op][0]
        if encoding.granularity not in family.granularities:
            return None
        scale, zero_point = encoding.scale, encoding.zero_point
        roles: dict[str, Any] = {**vars(encoding), "axis": encoding.axis}
        if family.block is not _whole:
            block = encoding.block or _whole(roles, shape)
            sizes = [size or whole for size, whole in zip(block, shape, strict=True)]
            if family.block is not _channels and not all(isinstance(size, int) for size in sizes):
                return None
            roles |= {"block_size": sizes, "group_size": sizes[-1] if sizes else 0}
            if family.block is _groups and (len(shape) != 2 or sizes[-1] < 2):
                return None
        if family.name != "per_tensor":
            scale = torch.as_tensor(scale, dtype=scale_dtype)
            zero_point = torch.as_tensor(zero_point, dtype=torch.int32).expand(scale.shape).contiguous()
            flat = family.block in (_whole, _channels)
            roles["scale"], roles["zero_point"] = (p.flatten() if flat else p for p in (scale, zero_point))
        if family.name == "per_tensor.tensor2":
            roles |= {limit: torch.tensor([roles[limit]]) for limit in ("quant_min", "quant_max")}
        arguments = {name: roles[role] for name, role in _roles(op).items()}
        if arguments.get("out_dtype") == torch.float32:
            arguments["out_dtype"] = None
        input_dtype = encoding.float_dtype if _ROWS[op][1] else encoding.dtype
        try:
            spelled = cls.read(op, arguments, shape, input_dtype)
        except QPassesError:  # This family would lay out the scales in another way.
            return None
        return spelled if spelled.encoding == encoding else None

    def inverse(self) -> "Conversion":
        """The DQ that reads what this Q writes, or the Q that writes what this DQ reads."""
        op = self.in_dialect(self.family.dequantize if self.quantizes else self.family.quantize)
        roles = {"dtype": self.encoding.dtype, **self.roles, "float_dtype": self.encoding.float_dtype}
        if roles.get("zero_point", 0) is None:  # Only a DQ can do without.
            roles["zero_point"] = torch.zeros_like(roles["scale"], dtype=torch.int32)
        return Conversion(op, {name: roles[role] for name, role in _roles(op).items()}, self.encoding)

    def in_dialect(self, op: Any) -> Any:
        """An ATen op in the dialect of this conversion."""
        return edge_op(op) if is_edge(self.op) else op

    def __deepcopy__(self, memo: object) -> Self:
        return self  # Nothing writes to it, and its scales can be large.


def _per_block(parameter: Tensor, block: Block, shape: Shape) -> Tensor:
    """Scales or zero points, with one dimension for each of the tensor's."""
    if len(block) == len(shape) and all(size is None or size > 0 for size in block):
        # A dimension with a scale per block is static, since the scales are constant.
        counts = [int(whole) / size if size else 1 for size, whole in zip(block, shape, strict=True)]
        grid = [*map(int, counts)]
        if grid == counts and parameter.numel() == math.prod(grid):
            return (parameter.detach() if parameter.requires_grad else parameter).reshape(grid)
    raise QPassesError(
        f"Scales or zero points of shape {list(parameter.shape)} do not fit a tensor of shape {list(shape)} "
        f"in blocks of {[size or 'all' for size in block]}. Give one for each block."
    )
