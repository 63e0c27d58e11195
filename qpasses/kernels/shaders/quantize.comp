#version 450
#extension GL_GOOGLE_include_directive : require
#define FLOATS readonly
#define WORDS writeonly
#include "tile.glsl"

#ifdef TEXTURE
#define LOAD_ROW(r) \
  if (has_row[r]) rows[r] = mix(vec4(0), imageLoad(texels, texel(r)), has_column);
#else
#define LOAD_ROW(r)                                                                         \
  if (has_row[r]) {                                                                         \
    uint i = float_start[r] + first_float;                                                  \
    if (WHOLE_ROWS && HALF) {                                                               \
      uvec2 pairs = half4s[r].at[i >> 2];                                                   \
      rows[r] = vec4(unpackHalf2x16(pairs.x), unpackHalf2x16(pairs.y));                     \
    } else if (WHOLE_ROWS) {                                                                \
      rows[r] = float4s[r].at[i >> 2];                                                      \
    } else {                                                                                \
      LOAD_ONE(r, 0) LOAD_ONE(r, 1) LOAD_ONE(r, 2) LOAD_ONE(r, 3)                           \
    }                                                                                       \
  }
#define LOAD_ONE(r, c) \
  if (has_column[c]) rows[r][c] = HALF ? unpackHalf2x16(uint(half1s[r].at[i + c])).x : float1s[r].at[i + c];
#endif

#define STORE_WORD(j) \
  if (has_word[j]) words[j].at[word_start[j] + first_word] = cell[j];

// torch's arithmetic. NaN is found by its bits, because a driver may assume that there is none.
uvec4 quantize(vec4 x) {
  x = mix(x, vec4(0), greaterThan(floatBitsToUint(x) & 0x7FFFFFFFu, uvec4(0x7F800000u)));
  vec4 steps = clamp(x * multiplier, float(low - zero_point), float(high - zero_point));
  return uvec4(ivec4(roundEven(steps)) + zero_point) & 255;
}

void main() {
  if (!find_tile()) return;
  mat4 rows = mat4(0);  // so padding becomes the zero point
  FOUR(LOAD_ROW)
  mat4 bytes = TRANSPOSED ? rows : transpose(rows);
  uvec4 cell = quantize(bytes[0]) | quantize(bytes[1]) << 8 | quantize(bytes[2]) << 16 | quantize(bytes[3]) << 24;
  if (WHOLE_CELL) {
    cells[0].at[(word_start[0] + first_word) >> 2] = cell;
  } else {
    FOUR(STORE_WORD)
  }
}
