"""Where each op will run: on the backend in integers, on the backend in float, or on the CPU."""

from collections.abc import Mapping

from torch.fx import Node

from qpasses.analysis import Dataflow, regions
from qpasses.diagnostics.rules.call import Call, Decomposer
from qpasses.diagnostics.rules.encodings import matching_schemes, unreadable_encoding
from qpasses.diagnostics.rules.limits import broken_limit
from qpasses.diagnostics.rules.problem import Problem
from qpasses.ir import bind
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
    verdicts = {node: verdict for node in flow.ops if (verdict := judge.op(node))}
    if any(rule.trivial for rule in flow.table.ops.values()):
        for region in regions(flow, kinds(verdicts)):
            if region.kind != HOST and all(flow.table.rule(node.target).trivial for node in region.ops):
                verdicts |= dict.fromkeys(region.ops, _TRIVIAL)
    return verdicts


def kinds(verdicts: Mapping[Node, Verdict]) -> dict[Node, str]:
    return {node: HOST if isinstance(verdict, Problem) else verdict for node, verdict in verdicts.items()}


_TRIVIAL = Problem(
    "trivial-delegate",
    "It computes nothing and no delegated op is next to it, so the backend leaves it out.",
    "Get a neighbouring op delegated, and this one follows.",
)


class _Judge:
    def __init__(self, flow: Dataflow) -> None:
        self.flow, self.table = flow, flow.table
        self.decomposer = Decomposer()
        self.quantize = f"qp.quantize(model, calibration, {self.table.name!r})"

    def op(self, node: Node) -> Verdict | None:
        """None for an op that lowering removes."""
        call = Call.of(node, self.flow.program.val, self.flow.is_stored)
        if _does_nothing(call):
            return None
        if call.is_dynamic and not self.table.dynamic_shapes:
            return Problem(
                "dynamic-shape",
                "It has a dynamic size, and the backend needs static shapes.",
                "Export the quantized model again without dynamic_shapes.",
                f"shape {next(list(t.shape) for t in call.tensors if not all(isinstance(n, int) for n in t.shape))}",
            )
        if problem := unreadable_encoding(self.flow, node):
            return problem
        verdict = self._whole(call)
        if self._is_final(call, verdict) or (parts := self.decomposer.parts(call)) is None:
            return verdict
        return self._in_parts(call, verdict, parts)

    def _is_final(self, call: Call, verdict: Verdict) -> bool:
        if is_edge(call.node.target) or not call.arguments or call.is_a(*_RENAMED):
            return True
        if isinstance(verdict, Problem):
            return verdict.rule not in ("unsupported-op", "op-limit") or call.is_a(*_NORM_PASSES)
        return verdict == INTEGER or self.table.lists(call.op) or bool(self.table.defaults.native)

    def _in_parts(self, call: Call, whole: Verdict, parts: list[Call]) -> Verdict | None:
        """Parts have no Q/DQ between them, so several of them can only run in float."""
        parts = [part for part in parts if not _does_nothing(part)]
        for part in parts:
            rule = self.table.rule(part.op)
            if len(parts) == 1:
                verdict = self._under(rule, part, call.node)
            elif rule.native and (
                FLOAT in rule.native or not any(t.is_floating_point() for t in part.tensors)
            ):
                verdict = broken_limit(part, rule) or (FLOAT if FLOAT in rule.native else INTEGER)
            else:
                verdict = self._unsupported(part, rule)
            if isinstance(verdict, Problem):
                if isinstance(whole, Problem) and (whole.rule == "op-limit" or part.is_a(op_name(call.op))):
                    return whole
                if isinstance(whole, Problem) and (
                    len(parts) == 1 or not self.table.runs("aten.add.Tensor", FLOAT)
                ):
                    return whole if verdict.rule == "unsupported-op" else verdict
                becomes = f"Lowering splits it up, and the {op_name(part.op)} in it stays on the CPU."
                return Problem(verdict.rule, f"{becomes} {verdict.message}", verdict.remedy, verdict.detail)
        return verdict if parts else None

    def _whole(self, call: Call) -> Verdict:
        return self._under(self.table.rule(call.op), call, call.node)

    def _under(self, rule: Rule, call: Call, node: Node) -> Verdict:
        """The verdict on a call that has the Q/DQ of `node` around it."""
        if not rule.native or rule.rewritten:
            return self._unsupported(call, rule)
        if problem := broken_limit(call, rule):
            return problem
        if not any(tensor.is_floating_point() for tensor in call.tensors):
            return INTEGER
        integer = self.flow.is_integer(node)
        schemes = matching_schemes(self.flow, node)
        if any(name in rule.native for name in schemes):
            return self._unmarked(node) or (INTEGER if integer else FLOAT)
        weight = bind(node).get("weight") if rule.whole_scheme else None
        if FLOAT in rule.native and weight not in self.flow.dequantizers(node):
            return FLOAT
        native = ", ".join(rule.native)
        if integer:
            return Problem(
                "unsupported-scheme",
                f"It is quantized as {' or '.join(schemes) or 'no scheme of the table'}, and runs only as {native}.",
                "Give it one of those with `overrides=` in qp.quantize.",
            )
        operands = self.flow.float_operands(self.flow.head(node))
        return Problem(
            "not-quantized",
            f"It is {'only partly' if self.flow.dequantizers(node) else 'not'} quantized, and runs only as {native}.",
            f"Quantize it, as {self.quantize} does.",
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
            f"Quantize with the backend's quantizer, as {self.quantize} does.",
        )

    def _unsupported(self, call: Call, rule: Rule) -> Problem:
        message = "The backend does not run this op."
        remedy = "Replace it with ops that the backend runs, or move it out of the model."
        if rule.keep:
            remedy = "Leave it: it runs on the CPU, which beats decomposing it."
        elif norm := next((name for op, name in _NORM_PASSES.items() if call.is_a(op)), None):
            remedy = f"Apply qp.{norm}({self.table.name!r}) before quantizing, or use qp.quantize."
        elif rule.rewritten and rule.native:
            message = "The backend runs it only after its quantizer has rewritten it."
            remedy = f"Quantize with the backend's quantizer, as {self.quantize} does."
        return Problem("unsupported-op", message, remedy)


def _does_nothing(call: Call) -> bool:
    """Lowering drops a cast to the same dtype, and a slice of everything."""
    if call.is_a("aten.to"):
        return len({tensor.dtype for tensor in call.tensors}) == 1 and not call.arguments.get("memory_format")
    if call.is_a("aten.slice"):
        return str(call.inputs[0].shape) == str(call.result.shape)
    return False
