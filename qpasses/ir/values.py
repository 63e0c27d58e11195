"""What is known of a value without running the graph: its shape and dtype."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Node
from torch.utils._mode_utils import no_dispatch

from qpasses.ir.ops import aten_op

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def in_dependency_order(node: Node, known: Callable[[Node], bool]) -> list[Node]:
    """`node` and what it depends on, short of what is `known`, inputs first. Depth costs no stack."""
    if not node.args and not node.kwargs:
        return [node]
    order: dict[Node, None] = {}
    pending = [node]
    while pending:
        waiting = [n for n in pending[-1].all_input_nodes if n not in order and not known(n)]
        if waiting:
            pending += waiting
        else:
            order[pending.pop()] = None
    return list(order)


class Faker:
    """Runs ops on fake tensors. That is most of the cost of adding a node, so equal calls run once."""

    def __init__(self, mode: FakeTensorMode) -> None:
        self.mode = mode
        self._results: dict[Hashable, Any] = {}

    def tensor(self, real: torch.Tensor) -> Any:
        return self._once(
            ("tensor", _signature(real)),
            lambda: torch.empty_strided(real.shape, real.stride(), dtype=real.dtype),
        )

    def call(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key = op, _signature(args), _signature(tuple(kwargs.items()))
        return self._once(key, lambda: aten_op(op)(*args, **kwargs))

    def cast(self, value: FakeTensor, dtype: torch.dtype) -> Any:
        return self._once((_signature(value), dtype), lambda: torch.empty_like(value, dtype=dtype))

    def _once(self, key: Hashable, run: Callable[[], Any]) -> Any:
        if key not in self._results:
            with self.mode, torch.no_grad():
                self._results[key] = run()
        return _copy(self._results[key])


def _copy(value: Any) -> Any:
    """No two nodes may share a value: a pass that traces with them would take them for one input."""
    if not isinstance(value, FakeTensor):
        return type(value)(map(_copy, value)) if isinstance(value, tuple | list) else value
    # FakeTensor's constructor takes five times as long, most of it in checks.
    with no_dispatch():
        twin = torch.Tensor._make_subclass(
            FakeTensor, value, dispatch_device=True, device_for_backend_keys=value.fake_device
        )
    vars(twin).update(vars(value))
    return twin


def _signature(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        layout = (*value.shape, *value.stride())
        symbolic = getattr(value, "_has_symbolic_sizes_strides", False)
        return value.dtype, getattr(value, "fake_device", None), _signature(layout) if symbolic else layout
    if isinstance(value, tuple | list):
        return tuple(map(_signature, value))
    if isinstance(value, _SYMBOLIC):
        return value.node.expr
    return type(value), value
