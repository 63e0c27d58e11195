"""The packed layouts. Each is described once, here, for the CPU kernels, the shaders and the size checks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from qpasses.errors import QPassesError, suggest
from qpasses.kernels import _native

MAX_RANK = 8
MAX_BYTES = 1 << 48

# A shape is read from the right. Missing dimensions are 1, and all further ones are B.
B, C, H, W = -4, -3, -2, -1


@dataclass(frozen=True)
class Layout:
    """A row-major array of tiles. A tile is a 32-bit word of four values, or a block of four words."""

    name: str
    order: tuple[int, int, int, int]  # of the tiles, the outermost axis first
    word: int | None  # the axis along which a word's values lie
    block: int | None = None  # the axis along which a block's words lie
    bits: int = 8  # with 4, the next four steps along `block` share the block, in its high nibbles
    weight_dims: tuple[str, ...] = ()  # a weight's dimensions; an activation may have any rank
    row_multiple: int = 1  # what the last dimension must be a multiple of

    @property
    def range(self) -> tuple[int, int]:
        return (-8, 7) if self.bits == 4 else (-128, 127)

    def tile(self, axis: int) -> int:
        """How many steps along an axis one tile holds."""
        return 4 if axis == self.word else 32 // self.bits if axis == self.block else 1

    def strides(self, shape: Sequence[int]) -> tuple[list[int], int]:
        """The bytes between tiles along each of at least four axes, and in all. Sizes may be symbolic."""
        sizes = at_least_4d(shape)
        strides = [0] * len(sizes)
        step = 1 if self.word is None else 4 if self.block is None else 16
        for axis in (*reversed(self.order), *range(B - 1, -len(sizes) - 1, -1)):
            strides[axis] = step
            step = step * ((sizes[axis] + self.tile(axis) - 1) // self.tile(axis))
        return strides, step

    def check(self, shape: Sequence[int]) -> None:
        if len(shape) > MAX_RANK:
            raise QPassesError(
                f"The kernels take ranks up to {MAX_RANK}, not {len(shape)}. Flatten the batch."
            )
        if self.weight_dims and len(shape) != len(self.weight_dims):
            raise QPassesError(
                f"Layout {self.name!r} takes a weight of shape [{', '.join(self.weight_dims)}], "
                f"not {list(shape)}."
            )
        if self.row_multiple > 1 and shape[W] % self.row_multiple != 0:
            raise QPassesError(
                f"Layout {self.name!r} needs K to be a multiple of {self.row_multiple}, but the weight "
                f"has shape {list(shape)}. Pad its last dimension."
            )


LAYOUTS = {
    layout.name: layout
    for layout in (
        Layout("plain", (B, C, H, W), word=None),
        Layout("4W", (B, C, H, W), word=W),
        Layout("4C", (B, H, W, C), word=C),
        Layout("4H", (B, C, W, H), word=H),
        Layout("4C1W", (B, H, C, W), word=C),
        Layout("4W4C", (B, H, W, C), word=C, block=W),
        Layout("4H4W", (B, C, H, W), word=W, block=H),
        Layout("q8_linear", (B, C, W, H), word=W, block=H, weight_dims=("N", "K"), row_multiple=4),
        Layout("q4_linear", (B, C, H, W), word=W, block=H, bits=4, weight_dims=("N", "K"), row_multiple=8),
        Layout("q8_conv2d", (C, W, B, H), word=W, block=B, weight_dims=("OC", "KH", "KW", "IC")),
    )
}


def at_least_4d(shape: Sequence[int]) -> tuple[int, ...]:
    return (1,) * (4 - len(shape)) + tuple(shape)


def find_layout(name: str) -> Layout:
    if isinstance(name, str) and name in LAYOUTS:
        return LAYOUTS[name]
    raise QPassesError(f"Unknown layout {name!r}. {suggest(str(name), LAYOUTS)}")


@lru_cache(maxsize=1024)
def geometry(name: str, shape: tuple[int, ...]) -> tuple[_native.Geometry, int]:
    """A checked shape in a layout, as the CPU kernels take it, and its size in bytes."""
    layout = LAYOUTS[name]
    layout.check(shape)
    sizes = at_least_4d(shape)
    if layout.strides([max(size, 1) for size in sizes])[1] > MAX_BYTES:
        raise QPassesError(f"Shape {list(shape)} is too large: in layout {name!r} it passes 2**48 bytes.")
    strides, nbytes = layout.strides(sizes)
    axes = range(-len(sizes), 0)
    # With no words, bytes follow each other along the last axis that has more than one.
    word = layout.word or max((axis for axis in axes if sizes[axis] > 1), default=W)
    block = axes.index(layout.block) if layout.block else -1
    dims = [(sizes[axis], layout.tile(axis), strides[axis]) for axis in axes]
    return _native.Geometry(dims, axes.index(word), block, nbytes), nbytes
