from enum import Enum
from typing import Any, TypeAlias

_Capsule: TypeAlias = Any  # a tensor, as DLPack

class Type(Enum):
    FLOAT16 = 1
    BFLOAT16 = 2
    FLOAT32 = 3
    FLOAT64 = 4

class Shift(Enum):
    AFTER_ROUNDING = 0
    BEFORE_ROUNDING = 1
    EXACTLY = 2

class Geometry:
    def __init__(self, dims: list[tuple[int, int, int]], word: int, block: int, nbytes: int, /) -> None: ...

class Parameters: ...

def per_tensor(multiplier: float, zero_point: int, low: int, high: int, padding: int, /) -> Parameters: ...
def per_block(
    multipliers: _Capsule, zero_points: _Capsule, low: int, high: int, product: Type, shift: Shift, /
) -> Parameters: ...
def pack(
    axes: Geometry, tensor: _Capsule, packed: _Capsule, parameters: Parameters, threads: int, /
) -> None: ...
def unpack(
    axes: Geometry, tensor: _Capsule, packed: _Capsule, parameters: Parameters, threads: int, /
) -> None: ...
def isas() -> list[str]: ...
def use_isa(name: str, /) -> None: ...
