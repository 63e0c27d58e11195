"""Runs the float model, and keeps the tensors that the quantized graph's layers should give.

The model is watched, not exported: an export costs more than most comparisons.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from qpasses.calibration.batches import Batch
from qpasses.calibration.capture import evaluating
from qpasses.diagnostics.layers import Call, Calls, Place
from qpasses.errors import QPassesError

# For each norm, the shape whose rows it normalizes, given its input and its other arguments.
_ROWS: dict[str, Callable[[Tensor, Any], tuple[int, ...]]] = {
    "group_norm": lambda x, args: (len(x) * args[0], -1),
    "instance_norm": lambda x, _: (x.shape[:2].numel(), -1),
    "layer_norm": lambda x, args: (-1, torch.Size(args[0]).numel()),
    "rms_norm": lambda x, args: (-1, torch.Size(args[0]).numel()),
}
_RECTIFIERS = "relu", "relu_", "leaky_relu", "leaky_relu_"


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
    rectified: "Snapshot | None" = None
    """What it is the ReLU of. A positive factor passes through that."""
    unmatched_reader: str = ""
    """A module that reads it, and that left no op in the quantized graph."""


Snapshots = dict[Place, list[Snapshot]]


class Run(NamedTuple):
    outputs: list[Any]
    snapshots: Snapshots
    calls: Counter[str]
    """How often each module and torch function ran."""


def parting(name: str, how: str) -> QPassesError:
    return QPassesError(f"The models part at {name!r}: {how}. Pass the float model that was quantized.")


class _Recorder(TorchFunctionMode):
    def __init__(self, wanted: Collection[Place]) -> None:
        super().__init__()
        self.wanted = wanted
        self.snapshots: Snapshots = defaultdict(list)
        self.calls: Counter[str] = Counter()
        self._latest: Any = WeakIdKeyDictionary()

    def record(self, place: Place, value: Any) -> None:
        if place in self.wanted:
            with torch._C.DisableTorchFunction():  # Or these calls would count as the model's.
                leaves = [value] if isinstance(value, Tensor) else pytree.tree_leaves(value)
                floats = (leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point())
                self.snapshots[place] += map(self._snapshot, floats)

    def known(self, args: Sequence[Any]) -> Snapshot | None:
        """The snapshot of the first argument, unless that has been written since."""
        snapshot = self._latest.get(args[0]) if args and isinstance(args[0], Tensor) else None
        return snapshot if snapshot and snapshot.version == args[0]._version else None

    def _snapshot(self, tensor: Tensor) -> Snapshot:
        if tensor.is_inference():  # It keeps no count of its writes.
            with torch.inference_mode(False):
                return Snapshot(tensor.detach().clone())
        if (snapshot := self.known([tensor])) is None:
            snapshot = self._latest[tensor] = Snapshot(tensor.detach().clone(), tensor._version)
        return snapshot

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").partition(".")[0]
        known = self.known(args) if name in _ROWS or name in _RECTIFIERS or name == "batch_norm" else None
        result = func(*args, **(kwargs or {}))
        self.calls[function := f"{type(func).__name__}.{name}"] += 1  # As in meta["torch_fn"].
        self.record(Place(Call(function, self.calls[function]), "function"), result)
        if known and name == "batch_norm":
            known.folded = self._snapshot(result)
        elif known and name in _RECTIFIERS:
            self._snapshot(result).rectified = known
        elif known and args[0].numel() and (len(args) > 1 or name == "instance_norm"):
            known.rows, known.centered = _ROWS[name](args[0], args[1:]), name != "rms_norm"
            if known.rectified:
                known.rectified.rows, known.rectified.centered = known.rows, False
        return result


class Reference:
    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self._names: dict[torch.nn.Module, str] = {module: name for name, module in model.named_modules()}
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._recorder = _Recorder(())
        # Export leaves no modules to hook.
        exported = isinstance(model, GraphModule) and hasattr(model, "_in_spec")
        self._graph_calls = Calls(cast(GraphModule, model).graph.nodes) if exported else None

    def canonical(self, path: str, kind: str) -> str:
        """The float model's first name for a module that the quantized graph runs."""
        known = self._graph_calls.counts if self._graph_calls else self._modules
        if path not in known:
            raise parting(path, "the float one has no module of that name")
        if self._graph_calls:
            return path
        module = self._modules[path]
        own = f"{type(module).__module__}.{type(module).__qualname__}"
        # Users swap their own modules for equivalents that export better, so only PyTorch's must agree.
        if own != kind and all(str(name).startswith("torch.nn.modules.") for name in (own, kind)):
            kinds = type(module).__name__, kind.rpartition(".")[2]
            raise parting(path, "it is {} in the float one, and {} in the other".format(*kinds))
        return self._names[module]

    @contextmanager
    def watching(self, names: Collection[str]) -> Iterator[None]:
        """Runs the model as in eval mode, and leaves it as it was, buffers included."""
        with ExitStack() as undo:
            undo.enter_context(evaluating(self.model))
            copies = {buffer: buffer.detach().clone() for buffer in self.model.buffers()}
            for module, name in self._names.items():
                buffers = module._buffers
                undo.callback(buffers.update, dict(buffers))
                buffers.update({key: copies[buffer] for key, buffer in buffers.items() if buffer is not None})
                if name in names:
                    undo.enter_context(
                        module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True)
                    )
                    undo.enter_context(module.register_forward_hook(partial(self._leave, name)))
                elif name:
                    undo.enter_context(module.register_forward_pre_hook(partial(self._enter_unmatched, name)))
            yield

    def _enter(self, name: str, _: Any, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():  # As it is inside torch.cond.
            self._recorder.calls[name] += 1
            value = args[0] if len(args) == 1 and not kwargs else (args, kwargs)
            self._recorder.record(Place(Call(name, self._recorder.calls[name]), "in"), value)

    def _leave(self, name: str, _: Any, args: Any, result: Any) -> None:
        if not torch.compiler.is_compiling():
            self._recorder.record(Place(Call(name, self._recorder.calls[name]), "out"), result)

    def _enter_unmatched(self, name: str, _: Any, args: Any) -> None:
        if not torch.compiler.is_compiling() and (known := self._recorder.known(args)):
            known.unmatched_reader = name

    def run(self, batch: Batch, inputs: list[Any], wanted: Collection[Place]) -> Run:
        recorder = self._recorder = _Recorder(wanted)
        model: Any = self.model
        if self._graph_calls:
            recorder.calls = self._graph_calls.counts + self._graph_calls.functions
            model = partial(_Watched(model, self._graph_calls, recorder).run, enable_io_processing=False)
            batch = Batch(tuple(inputs), {})
        # The model may write into its arguments.
        args, kwargs = pytree.tree_map_only(Tensor, torch.clone, tuple(batch))
        with torch.no_grad(), recorder:
            result = model(*args, **kwargs)
        outputs = pytree.tree_leaves(result)
        for position, output in enumerate(outputs):
            recorder.record(Place.output(position), output)
        self._recorder = _Recorder(())
        return Run(outputs, recorder.snapshots, recorder.calls)


class _Watched(Interpreter):
    """Records for an exported float model what hooks do for a Module."""

    def __init__(self, module: Any, calls: Calls, recorder: _Recorder) -> None:
        super().__init__(module)
        self.calls, self.recorder, self.extra_traceback = calls, recorder, False

    def run_node(self, node: Node) -> Any:
        value = super().run_node(node)
        if node.op == "call_function":
            for place in {*self.calls.places(node, node.users), *self.calls.places(node, ())}:
                self.recorder.record(place, value)
        return value
