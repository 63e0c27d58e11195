"""Runs a program node by node on copies of its tensors, and compares the results."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Interpreter
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from qpasses.analysis.integer_ops import holds_floats
from qpasses.ir import Program, ProgramLike, qdq_row

Results = dict[str, Any]
"""Each output, and each buffer or input that the run wrote to."""

_NOISY_RUNS = 40


class Machine(Interpreter):
    """`results` runs the program. Afterwards `env` holds every node's value."""

    def __init__(self, program: ProgramLike) -> None:
        self.program = Program(program)
        super().__init__(self.program.module, garbage_collect_values=False)
        self.extra_traceback = False
        self.state: dict[Tensor, Tensor] = {}
        """The program's tensors, each with the copy that the run may write to."""

    def results(self, inputs: Sequence[Any]) -> Results:
        exported = self.program.exported
        arguments = given = [_copy(value) for value in inputs]
        self.state = {}
        if exported:
            stored, remaining = {**exported.constants, **exported.state_dict}, iter(given)
            arguments = [
                next(remaining) if spec.kind == InputKind.USER_INPUT else self._own(stored[str(spec.target)])
                for spec in exported.graph_signature.input_specs
            ]
        with torch.no_grad():
            outputs = tree_leaves(self.run(*arguments, enable_io_processing=False))
        written = {original: copy for original, copy in self.state.items() if copy._version}
        if exported:
            for spec, value in zip(exported.graph_signature.output_specs, outputs, strict=True):
                if spec.kind == OutputKind.BUFFER_MUTATION:
                    written[stored[str(spec.target)]] = value
        # Retracing renames buffers, so they are told apart by what they held.
        return {
            **{f"output {i}": outputs[position] for i, position in enumerate(self.program.user_outputs())},
            **{f"buffer {i}": written[original] for i, original in enumerate(sorted(written, key=bits))},
            **{f"input {i}": v for i, v in enumerate(given) if isinstance(v, Tensor) and v._version},
        }

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self._own(self.fetch_attr(target))

    def _own(self, value: Any) -> Any:
        return self.state.setdefault(value, _copy(value)) if isinstance(value, Tensor) else value


class NoisyMachine(Machine):
    """Puts each op's operands and result off by up to `tolerance` of their largest value, at random.

    How far the outputs then move is how far a correct rewrite can move them: a lot after a Q on a rounding
    tie or a norm of tiny variance, and hardly at all elsewhere. Q and DQ stay exact unless `everywhere`.
    """

    def __init__(self, program: ProgramLike, tolerance: float, everywhere: bool = False) -> None:
        super().__init__(program)
        self.tolerance, self.everywhere = tolerance, everywhere
        self.random = torch.Generator().manual_seed(0)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        schema = getattr(target, "_schema", None)
        if qdq_row(target):
            return target(self._shake(args[0]) if self.everywhere else args[0], *args[1:], **kwargs)
        if schema is None or any(argument.alias_info for argument in schema.arguments):
            return target(*args, **kwargs)
        return map_aggregate(target(*map_aggregate(args, self._shake), **kwargs), self._shake)

    def output(self, target: Any, args: Any, kwargs: Any) -> Any:
        return map_aggregate(args[0], self._shake)

    def _shake(self, value: Any) -> Any:
        if not (isinstance(value, Tensor) and holds_floats(value) and value.numel()):
            return value
        info = torch.finfo(value.dtype)
        size = max(self.tolerance, 4 * info.eps) * max(float(value.abs().max()), info.tiny)
        shaken = value + size * (2 * torch.rand(value.shape, generator=self.random) - 1)
        # A later view depends on the strides, even those of dimensions of size 1.
        strides = shaken.stride() if 0 in value.stride() else value.stride()
        return value.new_empty_strided(value.shape, strides).copy_(shaken)


def difference(actual: Results, expected: Results, rerun: Callable[[], Results] | None = None) -> str | None:
    """How two runs differ, if they do. `rerun` gives noisy results, and twice their spread is allowed."""
    if actual.keys() != expected.keys():
        return f"It gives or writes {', '.join(actual)}, in place of {', '.join(expected)}."
    errors = {}
    for name, value in actual.items():
        if describe(value) != describe(expected[name]):
            return f"{name.capitalize()} is {describe(value)}, in place of {describe(expected[name])}."
        if not _identical(value, expected[name]):
            errors[name] = _distance(value, expected[name])
    slack = {name: torch.zeros_like(error) for name, error in errors.items()}
    for _ in range(_NOISY_RUNS):
        if not (errors and rerun):
            break
        noisy = rerun()
        slack = {name: slack[name].maximum(2 * _distance(noisy[name], expected[name])) for name in errors}
        errors = {name: error for name, error in errors.items() if (error > slack[name]).any()}
    for name, error in errors.items():
        worst = int((error - slack[name]).nan_to_num(0).argmax())
        got, wanted, bound = (
            torch.as_tensor(t[name]).flatten()[worst].item() for t in (actual, expected, slack)
        )
        allowed = f"Rounding explains {bound:.3g}" if rerun else "No bit may change"
        return f"Element {worst} of {name} is {got!r}, in place of {wanted!r}. {allowed}."
    return None


def describe(value: Any) -> str:
    if not isinstance(value, Tensor):
        return type(value).__name__
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"


def _identical(a: Any, b: Any) -> bool:
    return bits(a) == bits(b) if isinstance(a, Tensor) else bool(a == b)


def bits(tensor: Tensor) -> bytes:
    dense = tensor.detach().reshape(-1).clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8).numpy().tobytes()


def _distance(a: Any, b: Any) -> Tensor:
    x, y = torch.as_tensor(a).double(), torch.as_tensor(b).double()
    agree = (x == y) | (x.isnan() & y.isnan())
    return (x - y).abs().nan_to_num(torch.inf, torch.inf).masked_fill(agree, 0)


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value
