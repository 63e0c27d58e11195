"""What the inputs of norms look like, from a run of the float graph on a few batches."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Self

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.utils._pytree import tree_map_only

from qpasses.errors import QPassesError
from qpasses.passes.norms.reading import Norm

_ENOUGH_SAMPLES = 32


@dataclass(frozen=True)
class Extents:
    """Statistics of a norm's input, each as [sample, group]. For a layer norm, a token is a sample."""

    low: Tensor
    mean: Tensor
    high: Tensor
    deviation: Tensor
    """What the norm divides by."""

    @staticmethod
    def measure(norm: Norm, x: Tensor) -> Tensor:
        """The four statistics of one batch, stacked."""
        if norm.groups is None:
            groups = x.flatten(-norm.trailing).unsqueeze(0).flatten(0, -2).unsqueeze(1)
        else:
            groups = x.reshape(len(x), int(norm.groups), -1)
        mean = groups.mean(2, keepdim=True)
        squares = torch.linalg.vector_norm(groups - mean if norm.centers else groups, dim=2) ** 2
        deviation = (squares / groups.shape[2] + norm.eps).sqrt()
        return torch.stack([groups.amin(2), mean[..., 0], groups.amax(2), deviation])

    @classmethod
    def of(cls, batches: list[Tensor]) -> Self | None:
        stacked = torch.cat(batches, 1).double() if batches else None
        return cls(*stacked) if stacked is not None and stacked.isfinite().all() else None

    def mapped(self, shift: Tensor, gain: Tensor) -> "Extents":
        """The statistics of `(x - shift) * gain`."""
        low, mean, high = ((values - shift) * gain for values in (self.low, self.mean, self.high))
        return Extents(low, mean, high, self.deviation * gain)

    @property
    def dynamic_range(self) -> float:
        """The greatest magnitude, in deviations of the quietest group."""
        return float(torch.maximum(self.high.max(), -self.low.min()) / self.deviation.min())


def sample(
    module: GraphModule,
    norms: list[Norm],
    probes: Mapping[Node, Callable[[Tensor], None]],
    batches: Iterable[Any],
) -> dict[Node, Extents]:
    """Measures each norm's input, and shows each probe its node's first operand."""
    watcher, samples = _Watcher(module, norms, probes), 0
    for index, batch in enumerate(batches if norms else ()):
        inputs = tree_map_only(Tensor, Tensor.clone, batch if isinstance(batch, tuple | list) else (batch,))
        try:
            with torch.no_grad():
                watcher.run(*module.graph.process_inputs(*inputs), enable_io_processing=False)
        except (RuntimeError, IndexError, TypeError, ValueError, AssertionError) as error:
            raise QPassesError(f"The model fails on calibration batch {index}: {error}") from error
        if (samples := samples + watcher.batch_size) >= _ENOUGH_SAMPLES:
            break
    return {node: extents for node, seen in watcher.seen.items() if (extents := Extents.of(seen))}


class _Watcher(Interpreter):
    def __init__(
        self, module: GraphModule, norms: list[Norm], probes: Mapping[Node, Callable[[Tensor], None]]
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.norms, self.probes = {norm.node: norm for norm in norms}, probes
        self.seen: dict[Node, list[Tensor]] = {node: [] for node in self.norms}
        self.batch_size = 0
        # What follows the last norm need not run.
        self.skipped = set(takewhile(lambda node: node not in self.norms, reversed(module.graph.nodes)))

    def run_node(self, node: Node) -> Any:
        if node in self.skipped:
            return None
        if (norm := self.norms.get(node)) and (x := self.env[norm.input]).numel():
            self.seen[node].append(Extents.measure(norm, x))
            self.batch_size = len(x)
        if probe := self.probes.get(node):
            probe(self.env[node.all_input_nodes[0]])
        return super().run_node(node)
