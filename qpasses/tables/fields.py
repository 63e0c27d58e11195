"""The kinds of value in a table file, read as people type them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator

from qpasses.errors import suggest
from qpasses.tables.ops import filed_name

T = TypeVar("T")


def fold(text: str) -> str:
    """Names in a table ignore letter case and stray spaces."""
    return text.strip().lower()


def _fold_keys(section: Any) -> Any:
    if not isinstance(section, Mapping):
        return section
    folded = {fold(key): value for key, value in section.items()}
    if len(folded) < len(section):
        keys = [fold(key) for key in section]
        raise ValueError(f"{max(keys, key=keys.count)!r} is given twice, spelled differently. Keep one.")
    return folded


def one_of(what: str, choices: Any) -> BeforeValidator:
    """Matches text to the options of a Literal, and offers the nearest if it is none of them."""

    def match(value: Any) -> str:
        name = fold(str(value)).removeprefix("torch.")
        if name not in get_args(choices):
            raise ValueError(f"unknown {what} {value!r}. {suggest(name, get_args(choices))}")
        return name

    return BeforeValidator(match)


class Section(BaseModel):
    """A frozen TOML section that knows its own keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, section: Any) -> Any:
        section = _fold_keys(section)
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key in section if isinstance(section, dict) else ():
            if key not in keys:
                raise ValueError(f"unknown key {key!r}. {suggest(key, keys)}")
        return section


_DType = Literal[
    "int2", "int4", "int8", "int16", "int32", "int48", "uint4", "uint8", "uint16",
    "float8_e4m3fn", "float8_e5m2",
]  # fmt: skip
_Granularity = Literal["tensor", "channel", "token", "group", "block"]
_Family = Literal[
    "per_tensor", "per_tensor.tensor", "per_tensor.tensor2", "per_channel", "per_token", "per_channel_group",
    "affine", "float8",
]  # fmt: skip
_Meta = Literal["qnn", "arm", "samsung"]
_TensorDType = Literal[
    "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"
]
ConditionName = Literal[
    "called_directly", "constant_sizes", "equal_windows", "even_padding", "final_index", "four_dims",
    "global_pool", "indices_unused", "last_dim", "leading_indices", "no_cropping", "one_normalized_dim",
    "plain_long_strides", "row_or_kept_dims", "same_dtype", "several_inputs", "spatial_dims", "static_shapes",
    "stride_within_kernel", "unbatched_floats", "undilated_strides", "ungrouped_per_channel",
]  # fmt: skip

DType = Annotated[_DType, one_of("dtype", _DType)]
Granularity = Annotated[_Granularity, one_of("granularity", _Granularity)]
Family = Annotated[_Family, one_of("Q/DQ family", _Family)]
Meta = Annotated[_Meta, one_of("meta format", _Meta)]
TensorDType = Annotated[_TensorDType, one_of("dtype", _TensorDType)]
Condition = Annotated[ConditionName, one_of("condition", ConditionName)]
Name = Annotated[str, AfterValidator(fold)]
OpName = Annotated[str, AfterValidator(filed_name)]
Many = Annotated[tuple[T, ...], BeforeValidator(lambda one: [one] if isinstance(one, str | dict) else one)]
Named = Annotated[dict[str, T], BeforeValidator(_fold_keys)]
