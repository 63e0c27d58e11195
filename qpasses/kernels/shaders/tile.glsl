// What both shaders share: finding an invocation's tile, and moving its floats and its words.
//
// Axes are numbered in the order of the floats' memory, the innermost first. Floats are packed along axis X.
// A tile is 4 by 4 elements along X and Y: four rows of floats, and four words.
//
// Neighbouring invocations take a brick of tiles, shaped so that they move whole sectors of floats and of words.
//
// Each row and each word has a descriptor of its own, because on a large tensor they lie further apart than one
// descriptor may reach.
//
// TEXTURE, if defined, is the image format of the floats. FLOATS and WORDS are their access qualifiers.
#extension GL_EXT_shader_16bit_storage : require

layout(local_size_x = 128) in;

layout(constant_id = 0) const int X = 0;
layout(constant_id = 1) const int Y = 1;
layout(constant_id = 2) const int BLOCK = 4;  // a third axis along which four words lie in a row, or 4 if none does
layout(constant_id = 3) const int BRICK = 1;  // a 1, then in base 4 the axis of each low bit of the invocation index
layout(constant_id = 4) const bool HALF = false;        // the floats are float16
layout(constant_id = 5) const bool TRANSPOSED = false;  // a word's bytes run along Y, not X
layout(constant_id = 6) const bool WHOLE_ROWS = false;  // every row has four floats, so it is an aligned vector
layout(constant_id = 7) const bool ALL_ROWS = false;    // every tile has four rows
layout(constant_id = 8) const bool WHOLE_CELL = false;  // a tile's four words are an aligned vector
layout(constant_id = 9) const bool ALL_TILES = false;   // every invocation has a tile

layout(push_constant) uniform Box {
  uvec4 size;          // in elements
  uvec4 float_start;   // of each row in its window; for a texture, of the box along each axis
  uvec4 float_stride;  // between tiles; for a texture, w is the depth of one batch
  uvec4 word_start;    // of each word in its window
  uvec4 word_stride;   // between tiles
  uvec4 count;         // of tiles
  uvec3 reciprocal;    // of the count of bricks, for `divide`
  uint shifts;         // a byte for each reciprocal
  float multiplier;
  int zero_point;
  int low;
  int high;
};

#ifdef TEXTURE
layout(binding = 2, TEXTURE) uniform FLOATS image3D texels;
#else
layout(binding = 0) FLOATS buffer Float4s { vec4 at[]; } float4s[4];
layout(binding = 0) FLOATS buffer Float1s { float at[]; } float1s[4];
layout(binding = 0) FLOATS buffer Half4s { uvec2 at[]; } half4s[4];
layout(binding = 0) FLOATS buffer Half1s { uint16_t at[]; } half1s[4];
#endif
layout(binding = 1) WORDS buffer Cells { uvec4 at[]; } cells[4];
layout(binding = 1) WORDS buffer Words { uint at[]; } words[4];

// Descriptors may only be indexed by constants, so loops over rows and words are written out.
#define FOUR(step) step(0) step(1) step(2) step(3)

uvec4 tile;
uint first_float;
uint first_word;
bvec4 has_column;
bvec4 has_row;
bvec4 has_word;

// Division by multiplication (Granlund and Montgomery), exact below 2^31. Leaves the remainder in `rest`.
uint divide(uint n, uvec4 bricks, int axis, out uint rest) {
  uint upper, lower;
  umulExtended(n, reciprocal[axis], upper, lower);
  uint quotient = (upper + n) >> (shifts >> 8 * axis & 255);
  rest = n - quotient * bricks[axis];
  return quotient;
}

// False for spare invocations, at the edges of the box and in the last workgroup.
bool find_tile() {
  const uvec4 lanes = uvec4(0, 1, 2, 3);
  uint index = gl_GlobalInvocationID.x;
  uvec4 bits = uvec4(0), inside = uvec4(0), brick;
  for (uint axes = BRICK; axes > 1; axes >>= 2, index >>= 1) {
    uvec4 along = uvec4(equal(lanes, uvec4(axes & 3)));
    inside |= (along & index) << bits;
    bits += along;
  }
  uvec4 bricks = (count - 1 >> bits) + 1;
  brick.w = divide(divide(divide(index, bricks, 0, brick.x), bricks, 1, brick.y), bricks, 2, brick.z);
  tile = brick << bits | inside;

  bvec4 blocked = equal(lanes, uvec4(BLOCK));
  uvec4 floats = tile * float_stride;
  uvec4 steps = mix(tile * word_stride, (tile >> 2) * word_stride + (tile & 3), blocked);
  first_float = floats.x + floats.y + floats.z + floats.w;
  first_word = steps.x + steps.y + steps.z + steps.w;

  has_column = WHOLE_ROWS ? bvec4(true) : lessThan(4 * tile[X] + lanes, uvec4(size[X]));
  has_row = ALL_ROWS ? bvec4(true) : lessThan(4 * tile[Y] + lanes, uvec4(size[Y]));
  has_word = TRANSPOSED ? has_column : has_row;
  if (!ALL_ROWS && any(greaterThanEqual(tile, size))) has_row = bvec4(false);  // the padding along BLOCK
  return ALL_TILES || all(lessThan(tile, count));
}

#ifdef TEXTURE
ivec3 texel(uint row) {
  uvec4 at = tile;
  at[Y] = 4 * at[Y] + row;
  at += float_start;
  return ivec3(at.xy, at.z + at.w * float_stride.w);
}
#endif
