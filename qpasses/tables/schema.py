"""A loaded table, and the questions that it answers."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, PositiveInt, model_validator

from qpasses.errors import QPassesError, suggest
from qpasses.tables.fields import (
    Condition,
    DType,
    Family,
    Granularity,
    Many,
    Meta,
    Name,
    Named,
    OpName,
    Section,
    TensorDType,
    fold,
)
from qpasses.tables.ops import USUAL_SOURCE, lookup_names, own_names, preservable

if TYPE_CHECKING:
    import torch

    from qpasses.ir import Encoding

FLOAT = "float"
"""In `native`: the op runs unquantized."""
QUANTIZED = "quantized"
"""In a file's `native`: every scheme of the table."""

MEASURES = ("kernel_width", "kernel_area", "batch", "dimension")
"""What `at_most` can bound besides arguments. `dimension` is the input's longest, the batch aside."""

# Graphs hold these in a wider dtype, with a narrower range. The first is what quantizers emit.
_STORED_AS = {
    "int2": ("int8",),
    "int4": ("int8",),
    "uint4": ("uint8",),
    "uint16": ("int32", "uint16"),
    "int48": ("int32", "int64"),
}

# An encoding goes by its simplest granularity: per-channel scales of a single channel are per-tensor ones.
_WRITTEN_AS = {
    "tensor": ("tensor", "channel", "token", "group", "block"),
    "channel": ("channel", "token", "group", "block"),
    "token": ("token", "block"),
    "group": ("group", "block"),
    "block": ("block",),
}


class Spec(Section):
    """A kind of encoding."""

    dtype: DType
    granularity: Annotated[Many[Granularity], Field(min_length=1)] = ("tensor",)
    symmetric: bool = False
    dynamic: bool = False
    group_size: PositiveInt = 32
    """What `qp.quantize` uses for group granularity. Other sizes are accepted too."""

    @property
    def bits(self) -> int:
        return 8 if self.dtype.startswith("float8") else int(self.dtype.rpartition("int")[2])

    @property
    def quant_min(self) -> int:
        return 0 if self.dtype.startswith("u") else -(2 ** (self.bits - 1))

    @property
    def quant_max(self) -> int:
        return self.quant_min + (1 << self.bits) - 1

    @property
    def storage(self) -> "torch.dtype":
        """The dtype of the tensors that hold it: int8 for int4, say."""
        import torch

        dtype: torch.dtype = getattr(torch, _STORED_AS.get(self.dtype, (self.dtype,))[0])
        return dtype

    def holds(self, encoding: "Encoding") -> bool:
        """Whether an encoding's values are of this dtype."""
        if str(encoding.dtype).removeprefix("torch.") not in _STORED_AS.get(self.dtype, (self.dtype,)):
            return False
        return encoding.dtype.is_floating_point or (
            self.quant_min <= encoding.quant_min and encoding.quant_max <= self.quant_max
        )

    def matches(self, encoding: "Encoding") -> bool:
        return (
            self.holds(encoding)
            and any(g in self.granularity for g in _WRITTEN_AS[encoding.granularity])
            and (not self.symmetric or encoding.symmetric)
        )

    def __str__(self) -> str:
        words = ["dynamic"] * self.dynamic + ["symmetric"] * self.symmetric
        return " ".join([*words, self.dtype, "per", "/".join(self.granularity)])


class BiasSpec(Spec):
    """Its scales follow the weight's, so it has one for each channel unless it says otherwise."""

    granularity: Annotated[Many[Granularity], Field(min_length=1)] = ("tensor", "channel")


def usual_bias() -> BiasSpec:
    return BiasSpec(dtype="int32", symmetric=True)


class Scheme(Section):
    """Encodings that a backend runs together. A weight-only scheme has no `activation`."""

    activation: Spec | None = None
    weight: Spec
    bias: BiasSpec = Field(default_factory=usual_bias)
    quantizer: Name | None = None

    @property
    def static(self) -> bool:
        """Whether activations have calibrated parameters. Otherwise outputs and biases stay float."""
        return self.activation is not None and not self.activation.dynamic


class Rule(Section):
    """What a backend does with one op."""

    native: Many[Name] = ()
    """The schemes under which it runs, and "float" if it runs unquantized."""
    shares_encoding: bool = False
    """Its output takes the encoding of its data inputs."""
    fuses: Many[OpName] = ()
    """Activations that follow it with no rounding in between."""
    preserve: bool = False
    """It must reach the backend undecomposed."""
    keep: bool = False
    """Though the backend does not run it, it is better left whole than decomposed."""
    rewritten: bool = False
    """It runs only once the vendor's quantizer has rewritten it in other ops."""
    trivial: bool = False
    """It computes nothing, and the backend drops a delegate that holds only such ops."""

    # Limits. An op that breaks one is not delegated.
    tensor_dtypes: Many[TensorDType] = ()
    """What its tensors may be, as the graph shows them. Empty allows all."""
    max_rank: PositiveInt | None = None
    constant: Many[Name] = ()
    """Arguments that must be constants."""
    arguments: Named[bool | int | float] = Field(default_factory=dict)
    """Arguments that must have this value, in each element if they are lists."""
    at_most: Named[PositiveInt] = Field(default_factory=dict)
    """Upper bounds on arguments and on `MEASURES`."""
    requires: Many[Condition] = ()
    whole_scheme: bool = False
    """With a quantized weight it cannot run in float: the rest must be quantized too."""

    def fuses_with(self, op: Any) -> bool:
        return any(name in self.fuses for name in lookup_names(op))


class Backend(Section):
    """The top-level facts, which a file and a loaded table have in common."""

    name: str = ""
    description: str = ""
    dynamic_shapes: bool = False
    meta: Meta | None = None
    explicit_qdq: bool = False
    families: Many[Family] = ("per_tensor", "per_channel")
    any_encoding: bool = False
    float_bias: bool = False
    """The backend quantizes biases itself, and takes no layer whose bias comes from a DQ."""
    even_int4_rows: bool = False
    """The backend packs 4-bit weights in pairs, and computes wrong values if a row has one left over."""
    block_scale_bits: Annotated[int, Field(ge=1, le=32)] | None = None
    """The backend rounds block scales to integers this wide, times one scale per channel."""
    quantizer_mark: str = ""
    """The backend takes a float op only if its own quantizer left this key in `meta["custom"]`."""
    extra_activations: Many[Spec] = ()
    extra_constants: Many[Spec] = ()


class Table(Backend):
    """What one backend reads and runs. `load_table` makes one."""

    schemes: Mapping[str, Scheme]
    ops: Mapping[str, Rule] = Field(default_factory=dict)
    defaults: Rule = Field(default_factory=Rule)

    @model_validator(mode="after")
    def _has_a_scheme(self) -> Self:
        if not self.schemes:
            raise ValueError("there is no scheme. Add one, such as [schemes.a8w8], or extend a table.")
        return self

    def scheme(self, name: str | None = None) -> Scheme:
        """The scheme of that name, or the default."""
        if name is None:
            return next(iter(self.schemes.values()))
        if found := self.schemes.get(fold(str(name))):
            return found
        raise QPassesError(f"Table {self.name!r} has no scheme {name!r}. {suggest(str(name), self.schemes)}")

    def specs(self, constant: bool) -> tuple[Spec, ...]:
        """Each kind of fixed encoding that the backend takes on a constant, or on an activation."""
        schemes = self.schemes.values()
        specs = [*(s.activation for s in schemes if s.activation and s.static), *self.extra_activations]
        if constant:
            specs += [*(spec for s in schemes for spec in (s.weight, s.bias)), *self.extra_constants]
        return tuple(dict.fromkeys(specs))

    def accepts(self, encoding: "Encoding", constant: bool) -> bool:
        """Whether the backend takes an encoding on a constant, or on an activation, under any scheme."""
        return self.any_encoding or any(spec.matches(encoding) for spec in self.specs(constant))

    def misreads(self, bits: int, row_length: int) -> bool:
        """Whether the backend takes such a weight, and then computes wrong values with it."""
        return self.even_int4_rows and bits == 4 and row_length % 2 == 1

    def rule(self, op: Any) -> Rule:
        """The rule for an ATen or edge overload, a packet, or a name such as "aten.add.Tensor"."""
        names = lookup_names(op)
        for name in names:
            if rule := self.ops.get(name):
                return rule
        if rule := self.ops.get(USUAL_SOURCE.get(own_names(op)[-1], "")):
            return rule
        if names[0].count(".") == 1:  # A packet stands for the overloads that the table lists.
            return next((r for n, r in self.ops.items() if n.startswith(f"{names[0]}.")), self.defaults)
        return self.defaults

    def lists(self, op: Any) -> bool:
        """Whether an op has a rule under its own name, rather than as a case of a more general op."""
        return any(name in self.ops for name in own_names(op))

    def runs(self, op: Any, scheme: str | None = None) -> bool:
        """Whether the backend runs an op under a scheme (or "float"); by default, under any."""
        native = self.rule(op).native
        return bool(native) if scheme is None else scheme in native

    def keeps(self, op: Any) -> bool:
        """Whether an op should stay whole: the backend runs it, or its fallback beats a decomposition."""
        return self.runs(op) or self.rule(op).keep

    def preserve_ops(self) -> list[Any]:
        """The ops that `to_edge` must not decompose, in a new list, since `to_edge` changes it."""
        return [op for name, rule in self.ops.items() if rule.preserve for op in preservable(name)]

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"Table({self.name!r})"

    __str__ = __repr__
