// The shuffles: pieces of int8 rows to the cells of a layout, and back.
//
// Zipping the first half of n vectors with the second rotates the bits of each element's index by one.
// Every weave is such a rotation, so it and its inverse are a few zips, which every target does well.
#pragma once

#include <utility>

#include "isa.h"
#include "simd.h"

namespace qpasses {
namespace {

using enum Weave;

// Interleaves the low or high halves of each 16-byte part of `a` and `b`.
template <int kHigh, class V, int... kIndex>
QPASSES_INLINE V zip(V a, V b, std::integer_sequence<int, kIndex...>) {
  constexpr int kCount = sizeof...(kIndex), kPart = 16 / sizeof a[0];
  return __builtin_shufflevector(
      a, b, (kIndex % 2 * kCount + kIndex / kPart * kPart + kHigh * kPart / 2 + kIndex % kPart / 2)...);
}

template <class Unit, int kCount, int kBits, class V>
QPASSES_INLINE void rotate(V* v) {
  using Units = Vector<Unit, sizeof(V) / sizeof(Unit)>;
  constexpr std::make_integer_sequence<int, sizeof(V) / sizeof(Unit)> kIndices;
  V zipped[kCount];
  QPASSES_UNROLL
  for (int i = 0; i < kCount / 2; ++i) {
    zipped[2 * i] = V(zip<0>(Units(v[i]), Units(v[i + kCount / 2]), kIndices));
    zipped[2 * i + 1] = V(zip<1>(Units(v[i]), Units(v[i + kCount / 2]), kIndices));
  }
  QPASSES_UNROLL
  for (int i = 0; i < kCount; ++i) v[i] = zipped[i];
  if constexpr (kBits > 1) rotate<Unit, kCount, kBits - 1>(v);
}

// Moves kSize / 16 tiles at once, each in its own part of the vectors. Their cells must lie side by side.
template <Weave kWeave, Direction kDirection, bool kWhole, int kSize>
struct Gang {
  static constexpr bool kNibbles = kWeave == kWordNibbles || kWeave == kByteNibbles;
  static constexpr int kPieces = kWeave == kCopy          ? 1
                                 : kWeave == kTranspose   ? 16
                                 : kWeave == kWordNibbles ? 8
                                                          : 4;
  static constexpr int kCells = kNibbles ? kPieces / 2 : kPieces;
  using V = Vector<int8_t, kSize>;
  using Unsigned = Vector<uint32_t, kSize / 4>;

  QPASSES_INLINE static void weave(V* v) {
    if constexpr (kWeave == kWords || kWeave == kWordNibbles) rotate<uint32_t, 4, 2>(v);
    if constexpr (kWeave == kBytes || kWeave == kByteNibbles)
      rotate<int8_t, 4, kDirection == Direction::kPack ? 2 : 4>(v);
    if constexpr (kWeave == kTranspose) rotate<int8_t, 16, 4>(v);
  }

  QPASSES_INLINE static void pack(const Tiles& t, const V* outside, const int8_t* ints, int8_t* packed) {
    V v[kPieces];
    QPASSES_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      v[i] =
          load_parts<kSize>(ints + t.piece_offset[i], t.loops[0].ints);  // the scratch has 16 bytes to spare
      if (!kWhole) v[i] ^= (v[i] ^ t.padding) & outside[i];
    }
    auto join = [](V low, V high) { return V(Unsigned(low + 8) | Unsigned(high + 8) << 4); };
    if constexpr (kWeave == kWordNibbles) {
      QPASSES_UNROLL
      for (int i = 0; i < 4; ++i) v[i] = join(v[i], v[i + 4]);
    }
    weave(v);
    if constexpr (kWeave == kByteNibbles) v[0] = join(v[0], v[1]), v[1] = join(v[2], v[3]);
    QPASSES_UNROLL
    for (int i = 0; i < kCells; ++i) {
      if (!kWhole && !t.cell_bytes[i]) break;
      if constexpr (kSize == 16) {
        store_first(packed + i * t.cell_step, v[i], kWhole ? 16 : t.cell_bytes[i]);
      } else {
        t.stream ? stream(packed + i * t.cell_step, v[i]) : store(packed + i * t.cell_step, v[i]);
      }
    }
  }

  QPASSES_INLINE static void unpack(const Tiles& t, int8_t* ints, const int8_t* packed) {
    V v[kPieces] = {};
    QPASSES_UNROLL
    for (int i = 0; i < kCells; ++i) {
      if (!kWhole && !t.cell_bytes[i]) break;
      const int8_t* cell = packed + i * t.cell_step;
      if constexpr (kSize == 16) {
        v[i] = load_first(cell, kWhole ? 16 : t.cell_bytes[i]);
      } else {
        v[i] = load<V>(cell);
      }
    }
    auto split = [](V both, V& low, V& high) {
      low = (both & 15) - 8, high = (V(Unsigned(both) >> 4) & 15) - 8;
    };
    if constexpr (kWeave == kByteNibbles) split(v[1], v[2], v[3]), split(v[0], v[0], v[1]);
    weave(v);
    if constexpr (kWeave == kWordNibbles) {
      QPASSES_UNROLL
      for (int i = 0; i < 4; ++i) split(v[i], v[i], v[i + 4]);
    }
    QPASSES_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      if (!kWhole && !t.piece_bytes[i]) continue;
      store_parts(ints + t.piece_offset[i], t.loops[0].ints, v[i], kWhole ? 16 : t.piece_bytes[i]);
    }
  }

  [[gnu::noinline]] static void run(const Tiles& tiles, int64_t first, int64_t last) {
    const Tiles t = tiles;  // a copy that stores to int8 cannot alias
    const auto [inner, middle, outer] = t.loops;
    static constexpr int8_t kColumns[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    V outside[kPieces];
    for (int i = 0; i < kPieces; ++i) outside[i] = load_parts<kSize>(kColumns, 0) >= int8_t(t.piece_bytes[i]);
    for (int64_t k = 0; k < outer.count; ++k) {
      for (int64_t j = 0; j < middle.count; ++j) {
        int8_t* ints = t.ints + k * outer.ints + j * middle.ints;
        int8_t* packed = t.packed + k * outer.packed + j * middle.packed;
        for (int64_t i = first; i < last; i += kSize / 16) {
          if (kDirection == Direction::kPack)
            pack(t, outside, ints + i * inner.ints, packed + i * inner.packed);
          if (kDirection == Direction::kUnpack) unpack(t, ints + i * inner.ints, packed + i * inner.packed);
        }
      }
    }
    if (t.stream) fence();
  }
};

template <Weave kWeave, Direction kDirection, bool kWhole>
void move_tiles(const Tiles& tiles) {
  const Loop& inner = tiles.loops[0];
  bool touching = inner.packed == 16;
  for (uint8_t bytes : tiles.cell_bytes) touching &= bytes % 16 == 0;
  const int64_t ganged = touching ? inner.count - inner.count % (kWidth / 16) : 0;
  if (ganged > 0) Gang<kWeave, kDirection, kWhole, kWidth>::run(tiles, 0, ganged);
  if (ganged < inner.count) Gang<kWeave, kDirection, kWhole, 16>::run(tiles, ganged, inner.count);
}

template <Weave kWeave, Direction kDirection>
void move_tiles(const Tiles& tiles) {
  tiles.whole ? move_tiles<kWeave, kDirection, true>(tiles) : move_tiles<kWeave, kDirection, false>(tiles);
}

template <Direction kDirection>
constexpr TileKernel kTileKernels[] = {
    move_tiles<kCopy, kDirection>,        move_tiles<kWords, kDirection>,
    move_tiles<kBytes, kDirection>,       move_tiles<kTranspose, kDirection>,
    move_tiles<kWordNibbles, kDirection>, move_tiles<kByteNibbles, kDirection>};

TileKernel tile_kernel(Direction direction, Weave weave) {
  using enum Direction;
  return (direction == kPack ? kTileKernels<kPack> : kTileKernels<kUnpack>)[int(weave)];
}

}  // namespace
}  // namespace qpasses
