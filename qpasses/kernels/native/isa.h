// The inner loops that are compiled once per instruction set, and what they are given.
//
// Plain structs only: an inline function shared with isa.cpp could reach the linker in its AVX-512 build.
#pragma once

#include <cstdint>

namespace qpasses {

enum class Direction { kPack, kUnpack };
enum class Type { kInt8, kFloat16, kBFloat16, kFloat32, kFloat64 };

// When quantizing adds the zero point z to the product p. The choices differ on near-ties.
enum class Shift {
  kAfterRounding,   // round(p) + z
  kBeforeRounding,  // round(p + z), the sum rounded to the product's type first
  kExactly,         // round(p + z), the sum exact
};

struct Arithmetic {
  Type product;             // the type that the product is rounded to
  const void* multipliers;  // scales, or their reciprocals to quantize: double if `product` is, else float
  const int8_t* zero_points;
  Shift shift;
  int low, high;
};

// One level of a loop nest: its count, and its step through each array.
struct Loop {
  int64_t count, tensor, ints, param, packed;
};

// Rows of a tensor, and the same rows as int8. Steps through `ints` along a row are 1.
struct Rows {
  char* tensor;
  int8_t* ints;
  int64_t param;
  Loop along, across;
  bool adjoin;  // only padding lies between rows, so a row may run over into those still to be done
};

// How 16-byte cells of the packed bytes are cut from 16-byte pieces of int8 rows.
enum class Weave {
  kCopy,         // a cell is one piece
  kWords,        // 4 bytes from each of 4 rows, row by row
  kBytes,        // 4 bytes from each of 4 rows, column by column
  kTranspose,    // 1 byte from each of 16 rows
  kWordNibbles,  // two cells of kWords, from 8 rows, as the low and high nibbles of one
  kByteNibbles,  // two neighbouring cells of kBytes, likewise
};

// A nest of tiles that are all alike. A tile is up to 16 pieces, and the cells woven from them.
struct Tiles {
  int8_t* ints;
  int8_t* packed;
  Loop loops[3];  // the innermost first
  int64_t piece_offset[16], cell_step;
  uint8_t piece_bytes[16], cell_bytes[16];  // under 16 at the tensor's edges
  bool whole;                               // true if they are all 16
  bool stream;  // write past the caches: the output is large, and each four cells side by side are one line
  int8_t padding;
};

using RowKernel = void (*)(const Rows&, const Arithmetic&);
using TileKernel = void (*)(const Tiles&);

struct Isa {
  const char* name;
  RowKernel (*row_kernel)(Direction, Type, const Arithmetic&);
  TileKernel (*tile_kernel)(Direction, Weave);
};

extern const Isa baseline, avx2, avx512;

}  // namespace qpasses
