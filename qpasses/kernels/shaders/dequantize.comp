#version 450
#extension GL_GOOGLE_include_directive : require
#define FLOATS writeonly
#define WORDS readonly
#include "tile.glsl"

#define LOAD_WORD(j) \
  if (has_word[j]) cell[j] = words[j].at[word_start[j] + first_word];

#ifdef TEXTURE
#define STORE_ROW(r) \
  if (has_row[r]) imageStore(texels, texel(r), mix(vec4(0), HALF ? round_to_half(rows[r]) : rows[r], has_column));
#else
#define STORE_ROW(r)                                                         \
  if (has_row[r]) {                                                          \
    uint i = float_start[r] + first_float;                                   \
    uvec4 halves = HALF ? half_bits(rows[r]) : uvec4(0);                     \
    if (WHOLE_ROWS && HALF) {                                                \
      half4s[r].at[i >> 2] = halves.xz | halves.yw << 16;                    \
    } else if (WHOLE_ROWS) {                                                 \
      float4s[r].at[i >> 2] = rows[r];                                       \
    } else {                                                                 \
      STORE_ONE(r, 0) STORE_ONE(r, 1) STORE_ONE(r, 2) STORE_ONE(r, 3)        \
    }                                                                        \
  }
#define STORE_ONE(r, c)                                                 \
  if (has_column[c] && HALF) half1s[r].at[i + c] = uint16_t(halves[c]); \
  if (has_column[c] && !HALF) float1s[r].at[i + c] = rows[r][c];
#endif

// Vulkan lets a driver round to float16 in either direction, so the rounding is spelled out: ties to even.
uvec4 half_bits(vec4 x) {
  uvec4 bits = floatBitsToUint(abs(x));
  uvec4 normal = min(((bits + 0xFFF + (bits >> 13 & 1)) >> 13) - (112 << 10), 0x7C00);
  uvec4 subnormal = uvec4(roundEven(min(abs(x), 1) * 16777216.0));
  return mix(normal, subnormal, lessThan(bits, uvec4(113 << 23))) | floatBitsToUint(x) >> 16 & 0x8000;
}

vec4 round_to_half(vec4 x) {
  uvec4 bits = half_bits(x);
  return vec4(unpackHalf2x16(bits.x | bits.y << 16), unpackHalf2x16(bits.z | bits.w << 16));
}

vec4 dequantize(uvec4 cell, int place) { return vec4((ivec4(cell << 24 - 8 * place) >> 24) - zero_point) * multiplier; }

void main() {
  if (!find_tile()) return;
  uvec4 cell = uvec4(0);
  if (WHOLE_CELL) {
    cell = cells[0].at[(word_start[0] + first_word) >> 2];
  } else {
    FOUR(LOAD_WORD)
  }
  mat4 bytes = mat4(dequantize(cell, 0), dequantize(cell, 1), dequantize(cell, 2), dequantize(cell, 3));
  mat4 rows = TRANSPOSED ? bytes : transpose(bytes);
  FOUR(STORE_ROW)
}
