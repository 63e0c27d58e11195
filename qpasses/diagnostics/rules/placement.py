"""Where each op will run: on the backend in integers, on the backend in float, or on the CPU."""

from collections.abc import Mapping
from dataclasses import replace

from torch.fx import Node

from qpasses.analysis import Dataflow, regions
from qpasses.diagnostics.rules.call import Call, Decomposer
from qpasses.diagnostics.rules.encodings import matching_schemes, unreadable_encoding, weight_of
from qpasses.diagnostics.rules.limits import broken_limit
from qpasses.diagnostics.rules.problem import Problem
from qpasses.ir.ops import is_edge
from qpasses.tables import FLOAT, Rule
from qpasses.tables.ops import op_name

INTEGER, HOST = "integer", "cpu"

Verdict = str | Problem
"""INTEGER or FLOAT for an op that the backend takes, and otherwise why it does not."""

_NORM_PASSES = {
    "aten.group_norm": "DecomposeGroupNorm",
    "aten.instance_norm": "DecomposeNorms",
    "aten.layer_norm": "DecomposeNorms",
    "aten.rms_norm": "DecomposeNorms",
}
# Lowering only renames these and their special cases, so tracing them would tell nothing.
_RENAMED = ("aten.convolution", "aten.permute", "aten.view", "aten.hardtanh")


def place(flow: Dataflow) -> dict[Node, Verdict]:
    """A verdict for each op that survives lowering."""
    judge = _Judge(flow)
    verdicts = {node: verdict for node in flow.ops if (verdict := judge.verdict(node))}
    for node, verdict in verdicts.items():
        if verdict == INTEGER and isinstance(verdicts.get(flow.head(node)), Problem):
            verdicts[node] = FLOAT if flow.table.runs(node.target, FLOAT) else _ORPHANED
    if any(rule.trivial for rule in flow.table.ops.values()):
        for region in regions(flow, kinds(verdicts)):
            if region.kind != HOST and all(flow.table.rule(node.target).trivial for node in region.ops):
                verdicts |= dict.fromkeys(region.ops, _TRIVIAL)
    return verdicts


def kinds(verdicts: Mapping[Node, Verdict]) -> dict[Node, str]:
    return {node: HOST if isinstance(verdict, Problem) else verdict for node, verdict in verdicts.items()}


_ORPHANED = Problem(
    "not-quantized",
    "It is fused with the op before it, which stays on the CPU and hands it floats.",
    "Get that op delegated, and this one follows.",
)
_TRIVIAL = Problem(
    "trivial-delegate",
    "It computes nothing and no delegated op is next to it, so the backend leaves it out.",
    "Get a neighbouring op delegated, and this one follows.",
)


class _Judge:
    def __init__(self, flow: Dataflow) -> None:
        self.flow, self.table = flow, flow.table
        self.decomposer = Decomposer()
        self.runs_floats = any(FLOAT in rule.native for rule in self.table.ops.values())
        self.quantize_call = f"qp.quantize(model, calibration, {self.table.name!r})"

    def verdict(self, node: Node) -> Verdict | None:
        """None for an op that lowering removes."""
        call = Call.of(node, self.flow.program.val, self.flow.is_stored)
        if _does_nothing(call):
            return None
        if call.dynamic_shape and not self.table.dynamic_shapes:
            return Problem(
                "dynamic-shape",
                "It has a dynamic size, and the backend needs static shapes.",
                "Export the quantized model again without dynamic_shapes.",
                f"shape {call.dynamic_shape}",
            )
        if problem := unreadable_encoding(self.flow, node):
            return problem
        whole = self._with_qdq(call, node)
        if not self._may_decompose(call, whole) or (parts := self.decomposer.parts(call)) is None:
            return whole
        return self._in_parts(node, whole, [part for part in parts if not _does_nothing(part)])

    def _may_decompose(self, call: Call, whole: Verdict) -> bool:
        """Whether what lowering makes of an op could fare differently from the op."""
        if is_edge(call.node.target) or not call.arguments or call.is_a(*_RENAMED, *_NORM_PASSES):
            return False
        if isinstance(whole, Problem):
            return whole.rule == "op-limit" or not self.table.lists(call.op) or not self.table.runs(call.op)
        # Such an op passed as a case of another, but its parts may include more than that one.
        return not self.table.lists(call.op) and self.runs_floats and not self.table.defaults.native

    def _in_parts(self, node: Node, whole: Verdict, parts: list[Call]) -> Verdict | None:
        if len(parts) == 1:
            verdicts = [self._with_qdq(parts[0], node)]
        else:
            verdicts = [self._without_qdq(part) for part in parts]
        for part, verdict in zip(parts, verdicts, strict=True):
            if not isinstance(verdict, Problem):
                continue
            if isinstance(whole, Problem) and (whole.rule != "unsupported-op" or not self.runs_floats):
                return whole
            if len(parts) == 1:
                return verdict
            split = f"Lowering splits it up, and the {op_name(part.op)} in it stays on the CPU."
            return replace(verdict, message=f"{split} {verdict.message}")
        return verdicts[0] if verdicts else None

    def _without_qdq(self, part: Call) -> Verdict:
        rule = self.table.rule(part.op)
        if self.table.runs(part.op, FLOAT if part.has_floats else None):
            return broken_limit(part, rule) or (FLOAT if part.has_floats else INTEGER)
        return self._unsupported(part, rule)

    def _with_qdq(self, call: Call, node: Node) -> Verdict:
        """The verdict on a call that has the Q/DQ of `node` around it."""
        rule = self.table.rule(call.op)
        if not rule.native or rule.rewritten:
            return self._unsupported(call, rule)
        if problem := broken_limit(call, rule):
            return problem
        if not call.has_floats:
            return INTEGER
        integer = self.flow.is_integer(node)
        schemes = matching_schemes(self.flow, node)
        if any(name in rule.native for name in schemes):
            return self._unmarked(node) or (INTEGER if integer else FLOAT)
        weight = weight_of(node) if rule.whole_scheme else None
        if FLOAT in rule.native and weight not in self.flow.dequantizers(node):
            return FLOAT
        runs = f"runs only as {', '.join(rule.native)}"
        if integer:
            return Problem(
                "unsupported-scheme",
                f"It is quantized as {' or '.join(schemes) or 'no scheme of the table'}, and {runs}.",
                "Give it one of those with `overrides=` in qp.quantize.",
            )
        operands = self.flow.float_operands(self.flow.head(node))
        return Problem(
            "not-quantized",
            f"It is {'only partly' if self.flow.dequantizers(node) else 'not'} quantized, and {runs}.",
            f"Quantize it, as {self.quantize_call} does.",
            f"it reads {operands[0].name} in float" if operands else "its result is used in float",
        )

    def _unmarked(self, node: Node) -> Problem | None:
        key = self.table.quantizer_mark
        mark = node.meta.get("custom", {}).get(key)
        marked = all(mark.values()) if isinstance(mark, Mapping) else bool(mark)
        if not key or marked or not node.all_input_nodes:
            return None
        return Problem(
            "not-quantized",
            "The backend takes only what its own quantizer annotated, and this op lacks that mark.",
            f"Quantize with the backend's quantizer, as {self.quantize_call} does.",
        )

    def _unsupported(self, call: Call, rule: Rule) -> Problem:
        message = "The backend does not run this op."
        remedy = "Replace it with ops that the backend runs, or move it out of the model."
        if rule.keep:
            remedy = "Leave it: falling back to the CPU beats decomposing it."
        elif norm := next((name for op, name in _NORM_PASSES.items() if call.is_a(op)), None):
            remedy = f"Apply qp.{norm}({self.table.name!r}) before quantizing, or use qp.quantize."
        elif rule.rewritten and rule.native:
            message = "The backend runs it only after its quantizer has rewritten it."
            remedy = f"Quantize with the backend's quantizer, as {self.quantize_call} does."
        return Problem("unsupported-op", message, remedy)


def _does_nothing(call: Call) -> bool:
    """Lowering drops a cast to the same dtype, and a static slice of everything."""
    if call.is_a("aten.to"):
        return len({tensor.dtype for tensor in call.tensors}) == 1 and not call.arguments.get("memory_format")
    if call.is_a("aten.slice"):
        return not call.dynamic_shape and call.inputs[0].shape == call.result.shape
    return False
