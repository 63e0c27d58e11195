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

constexpr int kWidth = 4 * kLanes;  // in bytes

template <class T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * kCount)));
};
template <class T, int kCount>
using Vector = typename VectorOf<T, kCount>::Type;

using Bytes = Vector<int8_t, 16>;
using Words = Vector<uint32_t, 4>;
using Shorts = Vector<uint16_t, kLanes>;
using Ints = Vector<int32_t, kLanes>;
using Bits = Vector<uint32_t, kLanes>;
using Floats = Vector<float, kLanes>;
using Doubles = Vector<double, kLanes>;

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

QPASSES_INLINE void prefetch(const void* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset));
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
  if (count == 16) return load<Bytes>(from);
#if defined(__AVX512BW__)
  return Bytes(_mm_maskz_loadu_epi8((1u << count) - 1, from));
#else
  if (count == 12)
    return Bytes(Words{load<uint32_t>(from), load<uint32_t>(from + 4), load<uint32_t>(from + 8)});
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

// A vector from, or to, 16-byte parts that lie `step` bytes apart.
template <int kSize>
QPASSES_INLINE Vector<int8_t, kSize> load_parts(const int8_t* from, [[maybe_unused]] int64_t step) {
  if constexpr (kSize == 16) return load<Bytes>(from);
#if defined(__AVX2__)
  auto part = [&](int i) { return load<__m128i>(from + i * step); };
  if constexpr (kSize > 16) {
    const __m256i low = _mm256_set_m128i(part(1), part(0));
#if defined(__AVX512F__)
    return Vector<int8_t, 64>(
        _mm512_inserti32x4(_mm512_inserti32x4(_mm512_castsi256_si512(low), part(2), 2), part(3), 3));
#else
    return Vector<int8_t, 32>(low);
#endif
  }
#endif
}

template <int kPart = 0, class V>
QPASSES_INLINE void store_parts(int8_t* to, int64_t step, V value, int count) {
  const auto pairs = Vector<uint64_t, sizeof(V) / 8>(value);
  store_first(to + kPart * step, Bytes(__builtin_shufflevector(pairs, pairs, 2 * kPart, 2 * kPart + 1)),
              count);
  if constexpr (kPart + 1 < sizeof(V) / 16) store_parts<kPart + 1>(to, step, value, count);
}

// Writes a whole, aligned cache line past the caches, where the target can. End a series with `fence`.
template <class V>
QPASSES_INLINE void stream(int8_t* to, V value) {
#if defined(__AVX512F__)
  if constexpr (sizeof(V) == 64) return _mm512_stream_si512(reinterpret_cast<__m512i*>(to), __m512i(value));
#endif
  store(to, value);
}

QPASSES_INLINE void fence() {
#if defined(__AVX512F__)
  _mm_sfence();
#endif
}

// To the nearest integer, ties to even. Not for NaN. What int16 cannot hold still saturates in `narrow`.
QPASSES_INLINE Ints nearest(Floats x) {
  [[maybe_unused]] const Floats limit = splat(32767);  // x86 converts every overflow to the least int32
#if defined(__AVX512F__)
  return Ints(_mm512_cvtps_epi32(_mm512_min_ps(x, limit)));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtps_epi32(_mm256_min_ps(x, limit)));
#elif defined(__x86_64__)
  return Ints(_mm_cvtps_epi32(_mm_min_ps(x, limit)));
#elif defined(__aarch64__)
  return Ints(vcvtnq_s32_f32(float32x4_t(x)));
#else
  x = x > limit ? limit : x;
  x = x < -limit ? -limit : x;
  return Ints(x + 0x1.8p23f) - Ints(splat(0x1.8p23f));  // floats of that size are 1 apart
#endif
}

// Adds `offset` to each of `kCount` results of `nearest`, and clamps them to a range within int8.
template <int kCount>
QPASSES_INLINE Vector<int8_t, kCount> narrow(const Ints* v, int16_t offset, int8_t low, int8_t high) {
  using Result = Vector<int8_t, kCount>;
  auto clamp = [](auto x, auto least, auto most) {
    const decltype(x) floor = least + decltype(x){}, ceiling = most + decltype(x){};
    x = x < floor ? floor : x;
    return x > ceiling ? ceiling : x;
  };
  // x86 packs within 16-byte parts, so words come out interleaved.
#if defined(__AVX512F__)
  auto pair = [&](int i) {
    const __m512i shorts = _mm512_packs_epi32(__m512i(v[i]), __m512i(v[kCount == 16 ? i : i + 1]));
    return _mm512_adds_epi16(shorts, _mm512_set1_epi16(offset));
  };
  const Ints words = Ints(_mm512_packs_epi16(pair(0), pair(kCount == 64 ? 2 : 0)));
  const Ints ordered =
      __builtin_shufflevector(words, words, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  return clamp(load<Result>(&ordered), low, high);
#elif defined(__AVX2__)
  auto pair = [&](int i) {
    return _mm256_adds_epi16(_mm256_packs_epi32(__m256i(v[i]), __m256i(v[i + 1])), _mm256_set1_epi16(offset));
  };
  const Ints words = Ints(_mm256_packs_epi16(pair(0), pair(kCount == 16 ? 0 : 2)));
  const Ints ordered = __builtin_shufflevector(words, words, 0, 4, 1, 5, 2, 6, 3, 7);
  return clamp(load<Result>(&ordered), low, high);
#elif defined(__x86_64__)
  auto pair = [&](int i) {
    const __m128i shorts =
        _mm_adds_epi16(_mm_packs_epi32(__m128i(v[i]), __m128i(v[i + 1])), _mm_set1_epi16(offset));
    return __m128i(clamp(Vector<int16_t, 8>(shorts), low, high));
  };
  return Result(_mm_packs_epi16(pair(0), pair(2)));
#elif defined(__aarch64__)
  auto pair = [&](int i) {
    return vqaddq_s16(vqmovn_high_s32(vqmovn_s32(int32x4_t(v[i])), int32x4_t(v[i + 1])), vdupq_n_s16(offset));
  };
  return clamp(Result(vqmovn_high_s16(vqmovn_s16(pair(0)), pair(2))), low, high);
#else
  auto part = [&](int i) { return Bytes(clamp(v[i] + offset, low, high)); };
  auto evens = [](Bytes a, Bytes b) {
    return __builtin_shufflevector(a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
  };
  return Result(evens(evens(part(0), part(1)), evens(part(2), part(3))));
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
