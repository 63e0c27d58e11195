"""Turns a layout and a float storage into dispatches. shaders/tile.glsl explains the scheme."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from qpasses.kernels.layouts import LAYOUTS, B, C, H, Layout, W

WORKGROUP = 128
SECTOR_WORDS = 8
WINDOW_ALIGNMENT = 256  # the most that any device asks for

Windows = tuple[tuple[int, int], ...]  # the offset and size in bytes of four descriptors


class Limits(NamedTuple):
    window_bytes: int
    groups: int
    sectors: bool  # the device moves memory in sectors, and is slow to write part of one


class Floats(NamedTuple):
    """Where the floats of a [B, C, H, W] tensor lie."""

    sizes: tuple[int, ...]
    packed_axis: int
    itemsize: int
    texture: bool
    offset: int = 0  # in bytes


class Dispatch(NamedTuple):
    float_windows: Windows
    word_windows: Windows
    push_constants: bytes  # all but the arithmetic
    groups: int


@dataclass(frozen=True)
class Axis:
    """A range along one of the shader's axes."""

    size: int
    count: int  # invocations, with those that only write padding
    step: int  # elements per invocation
    float_stride: int  # between elements of a buffer; 0 in a texture
    tile: int  # elements per tile of the layout
    tile_words: int  # between those tiles
    blocked: bool
    brick: int = 1  # invocations in a brick
    start: int = 0

    @property
    def bricks(self) -> int:
        return -(-self.count // self.brick)

    @property
    def float_reach(self) -> int:
        return (self.count - 1) * self.step * self.float_stride

    @property
    def word_reach(self) -> int:
        return self.word((self.count - 1) * self.step)

    def word(self, i: int) -> int:
        return i // self.tile * self.tile_words + (i % 4 if self.blocked else 0)

    def halves(self) -> tuple["Axis", "Axis"]:
        whole = (
            4 if self.blocked and self.step == 1 and self.count > 4 else 1
        )  # cut between blocks, or inside one
        count = -(-self.count // (2 * whole)) * whole
        cut = count * self.step
        first = replace(self, size=min(self.size, cut), count=count)
        return first, replace(
            self, start=self.start + cut, size=self.size - first.size, count=self.count - count
        )


Box = tuple[Axis, ...]


class Span(NamedTuple):
    """An array in a buffer."""

    offset: int
    itemsize: int
    length: int

    def windows(self, starts: list[int], reach: int) -> tuple[Windows, list[int]]:
        """A window from each start to a vector beyond `reach`, and where each start lies in its window."""
        windows, places = [], []
        for start in starts:
            first = self.offset + min(start, self.length - 1) * self.itemsize
            end = self.offset + min(start + reach + 4, self.length) * self.itemsize
            base = first - first % WINDOW_ALIGNMENT
            windows.append((base, -(-(end - base) // 16) * 16))
            places.append((first - base) // self.itemsize)
        return tuple(windows), places


class Roles(NamedTuple):
    """The shader's first specialization constants: which axes are its X, Y and BLOCK."""

    x: int
    y: int
    block: int


@lru_cache(maxsize=256)
def plan(
    layout_name: str, floats: Floats, word_offset: int, limits: Limits
) -> tuple[tuple[int, ...], tuple[Dispatch, ...]]:
    """The specialization constants, and dispatches that cover the tensor within the device's limits."""
    layout = LAYOUTS[layout_name]
    box, roles = _box(layout, floats)
    x, y = box[roles.x], box[roles.y]
    transposed = layout.word != floats.packed_axis
    words = x if transposed else y
    whole_rows = x.size % 4 == 0
    all_rows = all(axis is x or axis.size == axis.count * axis.step for axis in box)
    whole_cell = words.blocked or (words.tile_words == 1 and words.size % 4 == 0)
    brick = _brick(box, floats.texture) if limits.sectors else []
    box = tuple(replace(axis, brick=1 << brick.count(place)) for place, axis in enumerate(box))
    parts = list(_split(box, floats.itemsize, limits))
    all_tiles = all(math.prod(axis.count for axis in part) == _groups(part) * WORKGROUP for part in parts)
    shape = (floats.itemsize == 2, transposed, whole_rows, all_rows, whole_cell, all_tiles)
    constants = (*roles, int("".join(map(str, (1, *brick[::-1]))), 4), *shape)
    word_span = Span(word_offset, 4, layout.strides(floats.sizes)[1] // 4)
    word_starts = [words.word(lane) for lane in range(4)]
    return constants, tuple(_dispatch(part, roles, floats, word_span, word_starts) for part in parts)


def texture_extent(sizes: tuple[int, ...], packed_axis: int) -> tuple[int, int, int]:
    b, c, h, w = (-(-sizes[axis] // 4) if axis == packed_axis else sizes[axis] for axis in (B, C, H, W))
    return w, h, b * c


def buffer_order(packed_axis: int) -> tuple[int, ...]:
    """The axes of a dense buffer, the outermost first."""
    return (*(axis for axis in (B, C, H, W) if axis != packed_axis), packed_axis)


def _box(layout: Layout, floats: Floats) -> tuple[Box, Roles]:
    """The whole tensor, with its axes in the order of the floats' memory."""
    sizes, x = floats.sizes, floats.packed_axis
    strides, _ = layout.strides(sizes)
    order = buffer_order(W if floats.texture else x)[::-1]
    y = min(
        (axis for axis in order if axis != x),
        key=lambda axis: (
            axis != layout.word,  # a tile must span the layout's word
            axis != layout.block and sizes[axis] == 1,
            floats.texture and axis == H,  # two rows share a sector, so one store should reach both
            axis != layout.block,
            strides[axis],
        ),
    )
    box = tuple(
        Axis(
            size=sizes[axis],
            count=-(-sizes[axis] // 4) if axis in (x, y) else sizes[axis] + -sizes[axis] % layout.tile(axis),
            step=4 if axis in (x, y) else 1,
            float_stride=0 if floats.texture else math.prod(sizes[inner] for inner in order[:place]),
            tile=layout.tile(axis),
            tile_words=strides[axis] // 4,
            blocked=axis == layout.block,
        )
        for place, axis in enumerate(order)
    )
    block = 4 if layout.block in (None, x, y) else order.index(layout.block)
    return box, Roles(order.index(x), order.index(y), block)


def _brick(box: Box, texture: bool) -> list[int]:
    """The axes along which a brick doubles in turn, until it holds whole sectors of floats and of words."""
    brick = [place for place in ((0, 1) if texture else (0,)) if box[place].count > 1]
    while True:
        strides = {
            place: axis.word(axis.step << brick.count(place))
            for place, axis in enumerate(box)
            if axis.count > 1 << brick.count(place)
        }
        if min(strides.values(), default=SECTOR_WORDS) >= SECTOR_WORDS:
            return brick
        brick.append(min(strides, key=strides.__getitem__))


def _groups(box: Box) -> int:
    return -(-math.prod(axis.bricks * axis.brick for axis in box) // WORKGROUP)


def _split(box: Box, itemsize: int, limits: Limits) -> Iterator[Box]:
    """Halves the box along whichever axis does most to break a limit, until none is broken."""
    room = limits.window_bytes - 2 * WINDOW_ALIGNMENT
    most_bricks = limits.groups * WORKGROUP // math.prod(axis.brick for axis in box)
    for total, shares, limit in (
        (sum, [axis.float_reach * itemsize for axis in box], room),
        (sum, [axis.word_reach * 4 for axis in box], room),
        (math.prod, [axis.bricks for axis in box], most_bricks),
    ):
        if total(shares) > limit:
            cut = shares.index(max(shares))
            for half in box[cut].halves():
                yield from _split((*box[:cut], half, *box[cut + 1 :]), itemsize, limits)
            return
    yield box


def _dispatch(box: Box, roles: Roles, floats: Floats, word_span: Span, word_starts: list[int]) -> Dispatch:
    first = sum(axis.word(axis.start) for axis in box)
    reach = sum(axis.word_reach for axis in box)
    word_windows, word_starts = word_span.windows([first + start for start in word_starts], reach)
    if floats.texture:
        float_windows: Windows = ((0, 0),) * 4
        float_starts = [axis.start // (4 if place == roles.x else 1) for place, axis in enumerate(box)]
        float_strides = [0, 0, 0, texture_extent((1, *floats.sizes[C:]), floats.packed_axis)[2]]
    else:
        first = sum(axis.start * axis.float_stride for axis in box)
        reach = sum(axis.float_reach for axis in box)
        span = Span(floats.offset, floats.itemsize, math.prod(floats.sizes))
        float_windows, float_starts = span.windows(
            [first + row * box[roles.y].float_stride for row in range(4)], reach
        )
        float_strides = [axis.float_stride * axis.step for axis in box]

    shifts = [(axis.bricks - 1).bit_length() for axis in box[:3]]
    fields = (
        *(axis.size for axis in box),
        *float_starts,
        *float_strides,
        *word_starts,
        *(axis.word(max(axis.step, axis.tile)) for axis in box),
        *(axis.count for axis in box),
        *(2 ** (32 + shift) // axis.bricks + 1 for shift, axis in zip(shifts, box[:3], strict=True)),
        int.from_bytes(bytes(shifts), "little"),
    )
    # A reciprocal's 33rd bit is implied, and a stride that long is along an axis of one tile.
    push_constants = struct.pack("28I", *(field % 2**32 for field in fields))
    return Dispatch(float_windows, word_windows, push_constants, _groups(box))
