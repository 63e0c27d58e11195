// The shuffles: pieces of int8 rows to the cells of a layout, and back.
//
// Zipping the first half of n vectors with the second rotates the bits of each element's index by one.
// Every weave is such a rotation, so it and its inverse are a few zips, which every target does well.
#pragma once

#include "isa.h"
#include "simd.h"

namespace qpasses {
namespace {

using enum Weave;

QPASSES_INLINE void zip(Bytes a, Bytes b, Bytes& low, Bytes& high) {
  low = __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  high = __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
}

QPASSES_INLINE void zip(Words a, Words b, Bytes& low, Bytes& high) {
  low = Bytes(__builtin_shufflevector(a, b, 0, 4, 1, 5));
  high = Bytes(__builtin_shufflevector(a, b, 2, 6, 3, 7));
}

template <class Unit, int kCount, int kBits>
QPASSES_INLINE void rotate(Bytes* v) {
  Bytes zipped[kCount];
  QPASSES_UNROLL
  for (int i = 0; i < kCount / 2; ++i) zip(Unit(v[i]), Unit(v[i + kCount / 2]), zipped[2 * i], zipped[2 * i + 1]);
  QPASSES_UNROLL
  for (int i = 0; i < kCount; ++i) v[i] = zipped[i];
  if constexpr (kBits > 1) rotate<Unit, kCount, kBits - 1>(v);
}

template <Weave kWeave, Direction kDirection>
QPASSES_INLINE void weave(Bytes* v) {
  if constexpr (kWeave == kWords || kWeave == kNibbles) rotate<Words, 4, 2>(v);
  if constexpr (kWeave == kBytes) rotate<Bytes, 4, kDirection == Direction::kPack ? 2 : 4>(v);
  if constexpr (kWeave == kTranspose) rotate<Bytes, 16, 4>(v);
}

template <Weave kWeave, Direction kDirection, bool kWhole>
void move_tiles(const Tiles& tiles) {
  constexpr int kCells = kWeave == kCopy ? 1 : kWeave == kTranspose ? 16 : 4;
  constexpr int kPieces = kWeave == kNibbles ? 8 : kCells;
  const Tiles t = tiles;  // a copy that stores to int8 cannot alias
  const Bytes padding = t.padding + Bytes{}, lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Bytes inside[kPieces];
  for (int i = 0; i < kPieces; ++i) inside[i] = lane < int8_t(t.piece_bytes[i]);

  auto pack = [&](const int8_t* ints, int8_t* packed) __attribute__((always_inline)) {
    Bytes v[kPieces];
    QPASSES_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      v[i] = load<Bytes>(ints + t.piece_offset[i]);  // the scratch ends in 16 spare bytes
      if (!kWhole) v[i] = (v[i] & inside[i]) | (padding & ~inside[i]);
    }
    if constexpr (kWeave == kNibbles) {
      QPASSES_UNROLL
      for (int i = 0; i < 4; ++i) v[i] = Bytes(Words(v[i] + 8) | Words(v[i + 4] + 8) << 4);
    }
    weave<kWeave, kDirection>(v);
    QPASSES_UNROLL
    for (int i = 0; i < kCells; ++i) {
      if (!kWhole && !t.cell_bytes[i]) break;
      store_first(packed + i * t.cell_step, v[i], kWhole ? 16 : t.cell_bytes[i]);
    }
  };
  auto unpack = [&](int8_t* ints, const int8_t* packed) __attribute__((always_inline)) {
    Bytes v[kPieces];
    QPASSES_UNROLL
    for (int i = 0; i < kCells; ++i) {
      if (kWhole || t.cell_bytes[i] == 16) {
        v[i] = load<Bytes>(packed + i * t.cell_step);
      } else {
        v[i] = t.cell_bytes[i] ? load_first(packed + i * t.cell_step, t.cell_bytes[i]) : Bytes{};
      }
    }
    weave<kWeave, kDirection>(v);
    if constexpr (kWeave == kNibbles) {
      QPASSES_UNROLL
      for (int i = 0; i < 4; ++i) v[i + 4] = Bytes(UBytes(v[i]) >> 4) - 8, v[i] = (v[i] & 15) - 8;
    }
    QPASSES_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      if (kWhole || t.piece_bytes[i]) store_first(ints + t.piece_offset[i], v[i], kWhole ? 16 : t.piece_bytes[i]);
    }
  };

  const auto [inner, middle, outer] = t.loops;
  for (int64_t k = 0; k < outer.count; ++k) {
    for (int64_t j = 0; j < middle.count; ++j) {
      int8_t* ints = t.ints + k * outer.ints + j * middle.ints;
      int8_t* packed = t.packed + k * outer.packed + j * middle.packed;
      for (int64_t i = 0; i < inner.count; ++i) {
        if constexpr (kDirection == Direction::kPack) {
          pack(ints + i * inner.ints, packed + i * inner.packed);
        } else {
          unpack(ints + i * inner.ints, packed + i * inner.packed);
        }
      }
    }
  }
}

template <Weave kWeave, Direction kDirection>
void move_tiles(const Tiles& tiles) {
  tiles.whole ? move_tiles<kWeave, kDirection, true>(tiles) : move_tiles<kWeave, kDirection, false>(tiles);
}

template <Direction kDirection>
constexpr TileKernel kTileKernels[] = {move_tiles<kCopy, kDirection>, move_tiles<kWords, kDirection>,
                                       move_tiles<kNibbles, kDirection>, move_tiles<kBytes, kDirection>,
                                       move_tiles<kTranspose, kDirection>};

TileKernel tile_kernel(Direction direction, Weave weave) {
  using enum Direction;
  return (direction == kPack ? kTileKernels<kPack> : kTileKernels<kUnpack>)[int(weave)];
}

}  // namespace
}  // namespace qpasses
