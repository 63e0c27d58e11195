"""Finds the RMS norms that models write out by hand, as Llama's and T5's do:

weight * (x * rsqrt(mean(x ** 2, -1, keepdim=True) + eps))
"""

from typing import Any

import torch
from torch.fx import Node

from qpasses.ir import Program, bind

aten = torch.ops.aten

_CASTS = (aten.to.dtype, aten.to.dtype_layout, aten.type_as.default)


def fuse_rms_norms(program: Program) -> None:
    """Respells each float32 one in the main graph as `aten.rms_norm`."""
    for rsqrt in program.graph.find_nodes(op="call_function", target=aten.rsqrt.default):
        if match := _match(program, rsqrt):
            product, x, eps = match
            product.target = aten.rms_norm.default
            product.args = (x, [program.val(x).shape[-1]], None, eps)
            program.erase(rsqrt)
            _absorb_weight(program, product)


def _match(program: Program, rsqrt: Node) -> tuple[Node, Node, float] | None:
    """The normalized product, its input and its eps."""
    padded = _arguments(rsqrt.args[0], aten.add.Tensor)
    mean = _arguments(padded.get("self"), aten.mean.dim)
    if not mean or not isinstance(eps := padded["other"], float) or padded["alpha"] != 1:
        return None
    power, square = (_arguments(mean["self"], op) for op in (aten.pow.Tensor_Scalar, aten.mul.Tensor))
    if not (power.get("exponent") == 2 or (square and square["self"] is square["other"])):
        return None
    x = _before_casts(program, (power or square)["self"])
    value, (product, *others) = program.val(x), rsqrt.users or [rsqrt]
    over_last = mean["keepdim"] and list(mean["dim"] or ()) in ([-1], [value.dim() - 1])
    if others or product.target is not aten.mul.Tensor or not over_last or not value.dim():
        return None
    factors = [node for node in product.all_input_nodes if _before_casts(program, node) is x]
    plain = value.dtype == program.val(product).dtype == torch.float32 and isinstance(value.shape[-1], int)
    unchanged = x not in program.overwritten(program.graph)
    return (product, factors[0], eps) if factors and plain and unchanged else None


def _absorb_weight(program: Program, norm: Node) -> None:
    last, user = norm, _only_user(norm)
    while user and _before_casts(program, user) is norm:
        last, user = user, _only_user(user)
    if user is None or user.target is not aten.mul.Tensor:
        return
    weight = next((node for node in user.all_input_nodes if node is not last), None)
    value = program.constant(weight) if weight else None
    if value is not None and value.dtype == torch.float32 and list(value.shape) == norm.args[1]:
        norm.update_arg(2, program.add_constant(value.detach(), "norm", norm))
        user.replace_all_uses_with(last)
        program.erase(user)


def _arguments(node: Any, op: Any) -> dict[str, Any]:
    return bind(node) if isinstance(node, Node) and node.target is op else {}


def _before_casts(program: Program, node: Node) -> Node:
    """Skips the casts that do nothing in a float32 model."""
    while node.target in _CASTS and program.val(program.input_of(node)).dtype == program.val(node).dtype:
        node = program.input_of(node)
    return node


def _only_user(node: Node) -> Node | None:
    users = [user for user in node.users if user.target is not aten._assert_tensor_metadata.default]
    return users[0] if len(users) == 1 else None
