// Vectors of the widest kind that this translation unit is compiled for.
//
// The kernels use the compiler's vector extensions. Only what those express badly is spelled per target.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

#define QPASSES_INLINE [[gnu::always_inline]] inline
#define QPASSES_UNROLL _Pragma("GCC unroll 16")

namespace qpasses {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

// Every kernel advances 16 elements at a time: one vector of bytes, or kParts vectors of floats.
constexpr int kStep = 16;
constexpr int kParts = kStep / kLanes;

using Bytes = int8_t __attribute__((vector_size(16)));
using UBytes = uint8_t __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Doubles = double __attribute__((vector_size(8 * kLanes)));

template <class V>
QPASSES_INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
QPASSES_INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

QPASSES_INLINE Floats splat(float value) { return value - Floats{}; }

// Copies 1 to 16 bytes, as two moves that may overlap.
QPASSES_INLINE void copy_short(int8_t* to, const int8_t* from, int count) {
  if (count >= 8) {
    std::memcpy(to, from, 8);
    std::memcpy(to + count - 8, from + count - 8, 8);
  } else if (count >= 4) {
    std::memcpy(to, from, 4);
    std::memcpy(to + count - 4, from + count - 4, 4);
  } else {
    to[0] = from[0], to[count / 2] = from[count / 2], to[count - 1] = from[count - 1];
  }
}

// Reads and writes the first `count` of 16 bytes, and touches no others.
QPASSES_INLINE Bytes load_first(const int8_t* from, int count) {
#if defined(__AVX512BW__)
  return Bytes(_mm_maskz_loadu_epi8((1u << count) - 1, from));
#else
  if (count == 16) return load<Bytes>(from);
  if (count == 12) return Bytes(Words{load<uint32_t>(from), load<uint32_t>(from + 4), load<uint32_t>(from + 8)});
  if (count == 8) return Bytes(Words{load<uint32_t>(from), load<uint32_t>(from + 4)});
  if (count == 4) return Bytes(Words{load<uint32_t>(from)});
  int8_t bytes[16] = {};
  copy_short(bytes, from, count);
  return load<Bytes>(bytes);
#endif
}

QPASSES_INLINE void store_first(int8_t* to, Bytes value, int count) {
  if (count == 16) return store(to, value);
#if defined(__AVX512BW__)
  _mm_mask_storeu_epi8(to, (1u << count) - 1, __m128i(value));
#else
  int8_t bytes[16];
  store(bytes, value);
  copy_short(to, bytes, count);
#endif
}

// Not for NaN, which each target treats in its own way.
QPASSES_INLINE Floats clamp(Floats x, Floats low, Floats high) {
#if defined(__AVX512F__)
  return _mm512_min_ps(_mm512_max_ps(x, low), high);
#elif defined(__AVX2__)
  return _mm256_min_ps(_mm256_max_ps(x, low), high);
#elif defined(__x86_64__)
  return _mm_min_ps(_mm_max_ps(x, low), high);
#else
  x = x < low ? low : x;
  return x > high ? high : x;
#endif
}

// Each value must fit int8.
QPASSES_INLINE Bytes narrow(const Ints (&v)[kParts]) {
#if defined(__AVX512F__)
  return Bytes(_mm512_cvtepi32_epi8(__m512i(v[0])));
#elif defined(__AVX2__)
  __m256i shorts = _mm256_packs_epi32(__m256i(v[0]), __m256i(v[1]));
  __m128i bytes = _mm_packs_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1));
  return Bytes(_mm_shuffle_epi32(bytes, 0xD8));
#elif defined(__x86_64__)
  return Bytes(_mm_packs_epi16(_mm_packs_epi32(__m128i(v[0]), __m128i(v[1])),
                               _mm_packs_epi32(__m128i(v[2]), __m128i(v[3]))));
#else
  auto evens = [](Bytes a, Bytes b) {
    return __builtin_shufflevector(a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
  };
  return evens(evens(Bytes(v[0]), Bytes(v[1])), evens(Bytes(v[2]), Bytes(v[3])));
#endif
}

QPASSES_INLINE Ints widen(const int8_t* from) {
#if defined(__AVX512F__)
  return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from)));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
#else
  auto twice = [](Bytes a) {
    return __builtin_shufflevector(a, a, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7);
  };
  return Ints(twice(twice(Bytes(Words{load<uint32_t>(from)})))) >> 24;
#endif
}

QPASSES_INLINE Bits widen(Shorts x) {
#if defined(__AVX512F__)
  return Bits(_mm512_cvtepu16_epi32(__m256i(x)));
#elif defined(__AVX2__)
  return Bits(_mm256_cvtepu16_epi32(__m128i(x)));
#else
  return Bits(__builtin_shufflevector(x, Shorts{}, 0, 4, 1, 5, 2, 6, 3, 7));
#endif
}

// Rounds away the `kDropped` lowest bits of each significand, ties to even. Not for NaN.
template <int kDropped>
QPASSES_INLINE Floats shorten(Floats x) {
  Bits bits = Bits(x);
  return Floats((bits + ((1u << (kDropped - 1)) - 1) + (bits >> kDropped & 1)) & (~0u << kDropped));
}

QPASSES_INLINE Floats from_float16(Shorts x) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(__m256i(x));
#elif defined(__F16C__)
  return _mm256_cvtph_ps(__m128i(x));
#elif defined(__aarch64__)
  return Floats(vcvt_f32_f16(float16x4_t(x)));
#else
  Bits bits = widen(x);
  Ints size = Ints(bits & 0x7FFF);
  Ints normal = (size << 13) + (112 << 23);
  Ints subnormal = Ints(__builtin_convertvector(size, Floats) * 0x1p-24f);
  Ints result = size < 0x400 ? subnormal : normal | ((size >= 0x7C00) & 0x7F800000);
  return Floats(Bits(result) | (bits & 0x8000) << 16);
#endif
}

QPASSES_INLINE Shorts to_float16(Floats x) {
#if defined(__AVX512F__)
  return Shorts(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__F16C__)
  return Shorts(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  return Shorts(vcvt_f16_f32(float32x4_t(x)));
#else
  Floats size = Floats(Bits(x) & 0x7FFFFFFF);
  Bits normal = (Bits(shorten<13>(size)) >> 13) - (112 << 10);
  Bits subnormal = Bits(size + 0.5f) & 0x7FF;  // floats near 0.5 are 2^-24 apart, as subnormal halves are
  Bits result = size < 0x1p-14f ? subnormal : size < 65520.0f ? normal : Bits{} + 0x7C00;
  result |= Bits(size != size) & 0x200;
  return __builtin_convertvector(result | (Bits(x) >> 16 & 0x8000), Shorts);
#endif
}

}  // namespace
}  // namespace qpasses
