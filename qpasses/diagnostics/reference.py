"""Runs the float model, and keeps the tensors that the quantized graph's layers should give.

The model is watched, not exported: an export costs more than most comparisons.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from qpasses.calibration.batches import Batch
from qpasses.calibration.capture import _evaluating as evaluating
from qpasses.diagnostics.layers import Call, Calls, Place
from qpasses.errors import QPassesError, suggest

# For each norm, the shape whose rows it normalizes, given its input and its second argument.
_ROWS: dict[str, Callable[[Tensor, Any], tuple[int, ...]]] = {
    "group_norm": lambda x, groups: (len(x) * groups, -1),
    "instance_norm": lambda x, _: (x.shape[:2].numel(), -1),
    "layer_norm": lambda x, shape: (-1, torch.Size(shape).numel()),
    "rms_norm": lambda x, shape: (-1, torch.Size(shape).numel()),
}


@dataclass(eq=False)
class Snapshot:
    """A tensor of the float model, safe from later writes, and what the model does with it next."""

    tensor: Tensor
    version: int = 0
    folded: "Snapshot | None" = None
    """The result of a batch norm on it, which the quantized layer gives instead if the norm was folded."""
    rows: tuple[int, ...] | None = None
    """If a norm reads it, the shape whose rows the norm treats apart."""
    centered: bool = True


Snapshots = dict[Place, list[Snapshot]]


class _Recorder(TorchFunctionMode):
    def __init__(self, wanted: Collection[Place]) -> None:
        super().__init__()
        self.wanted = wanted
        self.snapshots: Snapshots = defaultdict(list)
        self.calls: Counter[str] = Counter()
        self._functions: Counter[Any] = Counter()
        self._wanted_functions = {place.call.name: place for place in wanted if place.side == "function"}
        self._latest: Any = WeakIdKeyDictionary()

    def record(self, place: Place, value: Any) -> None:
        if place in self.wanted:
            with torch._C.DisableTorchFunction():  # Or these calls would be counted as the model's.
                tensors = [value] if isinstance(value, Tensor) else pytree.tree_leaves(value)
                floats = (t for t in tensors if isinstance(t, Tensor) and t.is_floating_point())
                self.snapshots[place] += map(self._snapshot, floats)

    def _known(self, tensor: Any) -> Snapshot | None:
        snapshot = self._latest.get(tensor) if isinstance(tensor, Tensor) else None
        return snapshot if snapshot and snapshot.version == tensor._version else None

    def _snapshot(self, tensor: Tensor) -> Snapshot:
        if (snapshot := self._known(tensor)) is None:
            version = -1 if tensor.is_inference() else tensor._version
            snapshot = Snapshot(tensor.clone(), version)
            if version >= 0:
                self._latest[tensor] = snapshot
        return snapshot

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling():
            return result
        name = getattr(func, "__name__", "").partition(".")[0]
        self._functions[func] += 1
        if place := self._wanted_functions.get(f"{name}_{self._functions[func]}"):  # As in meta["torch_fn"].
            self.record(place, result)
        if name.endswith("_norm") and args and (known := self._known(args[0])):
            if name == "batch_norm":
                known.folded = self._snapshot(result)
            elif name in _ROWS and args[0].numel():
                known.rows = _ROWS[name](args[0], args[1] if len(args) > 1 else None)
                known.centered = name != "rms_norm"
        return result


class Reference:
    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self._graph_calls: Calls | None = None
        self._names = {module: name for name, module in model.named_modules()}
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._recorder = _Recorder(())
        if isinstance(model, GraphModule) and hasattr(model, "_in_spec"):  # Export left no modules to hook.
            self._graph_calls = Calls(model.graph.nodes)

    def canonical(self, path: str) -> str:
        known = self._graph_calls.counts if self._graph_calls else self._modules
        if path not in known:
            raise QPassesError(
                f"The models part at {path!r}: the quantized one runs that module, and the float one has none "
                f"of that name. Pass the model that was quantized. {suggest(path, set(known) - {''})}"
            )
        return path if self._graph_calls else self._names[self._modules[path]]

    @contextmanager
    def watching(self, names: Collection[str]) -> Iterator[None]:
        """Runs the model as in eval mode, and leaves it as it was, buffers included."""
        with ExitStack() as undo:
            undo.enter_context(evaluating(self.model))
            copies = {buffer: buffer.clone() for buffer in self.model.buffers()}
            for module in self.model.modules():
                undo.callback(module._buffers.update, dict(module._buffers))
                module._buffers.update({k: copies[b] for k, b in module._buffers.items() if b is not None})
            for name in () if self._graph_calls else names:
                module = self._modules[name]
                undo.enter_context(module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
                undo.enter_context(module.register_forward_hook(partial(self._leave, name)))
            yield

    def _enter(self, name: str, _: Any, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():  # As it is inside torch.cond.
            self._recorder.calls[name] += 1
            value = args[0] if len(args) == 1 and not kwargs else (args, kwargs)
            self._recorder.record(Place(Call(name, self._recorder.calls[name]), "in"), value)

    def _leave(self, name: str, _: Any, args: Any, result: Any) -> None:
        if not torch.compiler.is_compiling():
            self._recorder.record(Place(Call(name, self._recorder.calls[name]), "out"), result)

    def run(self, batch: Batch, inputs: list[Any], wanted: Collection[Place]) -> tuple[list[Any], Snapshots, Counter[str]]:
        """The flattened outputs, the tensors at the wanted places, and how often each module was called."""
        recorder = self._recorder = _Recorder(wanted)
        if self._graph_calls:
            recorder.calls = self._graph_calls.counts
            run = partial(_Watched(self.model, self._graph_calls, recorder).run, enable_io_processing=False)
            batch = Batch(tuple(inputs), {})
        else:
            run = self.model
        args, kwargs = pytree.tree_map_only(Tensor, torch.clone, tuple(batch))  # The model may write into them.
        with torch.no_grad(), recorder:
            outputs = run(*args, **kwargs)
        self._recorder = _Recorder(())
        return pytree.tree_leaves(outputs), recorder.snapshots, recorder.calls


class _Watched(Interpreter):
    """Records for an exported float model what hooks do for a Module."""

    def __init__(self, module: Any, calls: Calls, recorder: _Recorder) -> None:
        super().__init__(module)
        self.calls, self.recorder = calls, recorder

    def run_node(self, node: Node) -> Any:
        value = super().run_node(node)
        if node.op == "call_function":
            for place in [*self.calls.places(node, node.users), *self.calls.places(node, ())]:
                self.recorder.record(place, value)
        return value
