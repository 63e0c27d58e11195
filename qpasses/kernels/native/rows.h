// The arithmetic: rows of floats to rows of int8 and back, bit for bit as torch's quantized_decomposed ops.
#pragma once

#include <type_traits>

#include "isa.h"
#include "simd.h"

namespace qpasses {
namespace {

using enum Type;

template <Type kType>
using Stored = std::conditional_t<kType == kInt8, int8_t, std::conditional_t<kType == kFloat32, float, uint16_t>>;

template <Type kType>
QPASSES_INLINE Floats load_floats(const Stored<kType>* from) {
  if constexpr (kType == kFloat16) return from_float16(load<Shorts>(from));
  if constexpr (kType == kBFloat16) return Floats(widen(load<Shorts>(from)) << 16);
  if constexpr (kType == kFloat32) return load<Floats>(from);
}

template <Type kType>
QPASSES_INLINE void store_floats(Stored<kType>* to, Floats x) {
  if constexpr (kType == kFloat16) store(to, to_float16(x));
  if constexpr (kType == kBFloat16) store(to, __builtin_convertvector(Bits(shorten<16>(x)) >> 16, Shorts));
  if constexpr (kType == kFloat32) store(to, x);
}

// torch does half-precision arithmetic in float32, and rounds each result.
template <Type kType>
QPASSES_INLINE Floats round_to(Floats x) {
  if constexpr (kType == kFloat16) return from_float16(to_float16(x));
  if constexpr (kType == kBFloat16) return shorten<16>(x);
  return x;
}

// The parameters of one vector of elements.
template <Type kProduct>
struct Params {
  using Scalar = std::conditional_t<kProduct == kFloat64, double, float>;
  std::conditional_t<kProduct == kFloat64, Doubles, Floats> multiplier;
  Ints zero_point;

  QPASSES_INLINE Params(Scalar m, int8_t z) : multiplier(m - decltype(multiplier){}), zero_point(z + Ints{}) {}
  QPASSES_INLINE Params(const Scalar* m, const int8_t* z) : zero_point(widen(z)) {
    std::memcpy(&multiplier, m, sizeof multiplier);
  }
};

template <Type kType, Type kProduct, Shift kShift>
struct Quantize {
  static constexpr Direction kDirection = Direction::kPack;
  using Element = Stored<kType>;
  using Param = Params<kProduct>;

  // Floats near this are 1 apart, so adding it rounds to even and leaves the integer in the low bits.
  static constexpr float kMagic = 0x1.8p23f;
  Floats low, high;

  explicit Quantize(const Arithmetic& a) : low(splat(kMagic + a.low)), high(splat(kMagic + a.high)) {}

  QPASSES_INLINE Ints quantize(Floats x, const Param& p) const {
    Floats zero_point = __builtin_convertvector(p.zero_point, Floats), magic = splat(kMagic);
    constexpr bool kEarly = kShift == Shift::kBeforeRounding;
    if constexpr (kProduct == kFloat64) {
      Doubles product = __builtin_convertvector(x, Doubles) * p.multiplier;
      if (kEarly) product += __builtin_convertvector(p.zero_point, Doubles);
      x = __builtin_convertvector(product + 0x1.8p52 - 0x1.8p52, Floats);
      x = (x == x ? x : kEarly ? zero_point : Floats{}) + (kEarly ? magic : magic + zero_point);
    } else {
      x *= p.multiplier;
      x = round_to<kProduct>(x == x ? x : Floats{});
      if (kEarly) x = round_to<kProduct>(x + zero_point) + magic;
      if (kShift == Shift::kExactly) x += magic + zero_point;
      if (kShift == Shift::kAfterRounding) {
        x = clamp(x + magic, low - zero_point, high - zero_point);
        return Ints(x) - (Ints(magic) - p.zero_point);
      }
    }
    return Ints(clamp(x, low, high)) - Ints(magic);
  }

  template <class ParamAt>
  QPASSES_INLINE void operator()(const Element* x, int8_t* q, ParamAt param) const {
    Ints parts[kParts];
    QPASSES_UNROLL
    for (int i = 0; i < kParts; ++i) parts[i] = quantize(load_floats<kType>(x + i * kLanes), param(i * kLanes));
    store(q, narrow(parts));
  }
};

template <Type kType, Type kProduct>
struct Dequantize {
  static constexpr Direction kDirection = Direction::kUnpack;
  using Element = Stored<kType>;
  using Param = Params<kProduct>;

  explicit Dequantize(const Arithmetic&) {}

  template <class ParamAt>
  QPASSES_INLINE void operator()(Element* x, const int8_t* q, ParamAt param) const {
    QPASSES_UNROLL
    for (int i = 0; i < kStep; i += kLanes) {
      const Param& p = param(i);
      auto product = __builtin_convertvector(widen(q + i) - p.zero_point, decltype(p.multiplier)) * p.multiplier;
      Floats value = __builtin_convertvector(product, Floats);
      store_floats<kType>(x + i, kProduct == kType ? value : round_to<kProduct>(value));
    }
  }
};

// Points to `count` strided values as a whole step: to themselves if they are one, else to a copy in `spare`.
template <class T>
QPASSES_INLINE const T* gather(const T* from, int64_t stride, int count, T (&spare)[kStep]) {
  if (stride == 1 && count == kStep) return from;
  for (int i = 0; i < count; ++i) spare[i] = from[i * stride];
  return spare;
}

extern "C" int64_t qp_ahead, qp_short;
template <class Op>
void convert_rows(const Rows& rows, const Arithmetic& arithmetic) {
  using Element = typename Op::Element;
  using Param = typename Op::Param;
  using Scalar = typename Param::Scalar;
  const Op op(arithmetic);
  const Loop along = rows.along, across = rows.across;
  const bool streams = along.tensor == 1 && along.param == 0 && along.count >= kStep;
  // Hardware prefetchers are slow to find a short row, so ask for the next one.
  const int64_t ahead = along.count <= qp_short && across.count > 1 && across.tensor > along.count
                            ? across.tensor * sizeof(Element) : qp_ahead;
  auto* tensor = reinterpret_cast<Element*>(rows.tensor);
  auto* multipliers = static_cast<const Scalar*>(arithmetic.multipliers) + rows.param;
  auto* zero_points = arithmetic.zero_points + rows.param;
  int8_t* ints = rows.ints;

  for (int64_t row = 0; row < across.count; ++row) {
    Element* x = tensor + row * across.tensor;
    int8_t* q = ints + row * across.ints;
    const Scalar* m = multipliers + row * across.param;
    const int8_t* z = zero_points + row * across.param;
    const Param shared(*m, *z);
    auto same = [&](int) -> const Param& { return shared; };
    if (streams) {
      const int64_t last = along.count - kStep;
#pragma GCC unroll 4
      for (int64_t i = 0; i < last; i += kStep) {
        __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(x + i) + ahead));
        op(x + i, q + i, same);
      }
      op(x + last, q + last, same);  // overlaps the step before, rather than run past the end
      continue;
    }
    Element spare_x[kStep] = {};
    Scalar spare_m[kStep] = {};
    int8_t spare_q[kStep] = {}, spare_z[kStep] = {};
    for (int64_t i = 0; i < along.count; i += kStep) {
      const int count = along.count - i < kStep ? along.count - i : kStep;
      auto apply = [&](auto* floats, auto* bytes) {
        if (along.param == 0) return op(floats, bytes, same);
        const Scalar* ms = gather(m + i * along.param, along.param, count, spare_m);
        const int8_t* zs = gather(z + i * along.param, along.param, count, spare_z);
        op(floats, bytes, [&](int lane) { return Param(ms + lane, zs + lane); });
      };
      if constexpr (Op::kDirection == Direction::kPack) {
        apply(gather(x + i * along.tensor, along.tensor, count, spare_x), spare_q);
        store_first(q + i, load<Bytes>(spare_q), count);
      } else {
        const bool in_place = along.tensor == 1 && count == kStep;
        store(spare_q, load_first(q + i, count));
        apply(in_place ? x + i : spare_x, spare_q);
        for (int lane = 0; !in_place && lane < count; ++lane) x[(i + lane) * along.tensor] = spare_x[lane];
      }
    }
  }
}

template <Direction kDirection>
void copy_rows(const Rows& rows, const Arithmetic&) {
  const Loop along = rows.along, across = rows.across;
  for (int64_t row = 0; row < across.count; ++row) {
    int8_t* x = reinterpret_cast<int8_t*>(rows.tensor) + row * across.tensor;
    int8_t* q = rows.ints + row * across.ints;
    constexpr bool kPack = kDirection == Direction::kPack;
    if (along.tensor == 1) {
      std::memcpy(kPack ? q : x, kPack ? x : q, along.count);
    } else {
      for (int64_t i = 0; i < along.count; ++i) kPack ? q[i] = x[i * along.tensor] : x[i * along.tensor] = q[i];
    }
  }
}

template <Type kType, Type kProduct>
RowKernel row_kernel(Direction direction, Shift shift) {
  using enum Shift;
  if (direction == Direction::kUnpack) return convert_rows<Dequantize<kType, kProduct>>;
  // Quantizing never multiplies in a type that cannot hold the input.
  if constexpr (kProduct == kType || kProduct >= kFloat32) {
    if (shift == kAfterRounding) return convert_rows<Quantize<kType, kProduct, kAfterRounding>>;
    if (shift == kBeforeRounding) return convert_rows<Quantize<kType, kProduct, kBeforeRounding>>;
    if constexpr (kProduct != kFloat64) return convert_rows<Quantize<kType, kProduct, kExactly>>;
  }
  return nullptr;
}

template <Type kType>
RowKernel row_kernel(Direction direction, const Arithmetic& a) {
  if (a.product == kFloat16) return row_kernel<kType, kFloat16>(direction, a.shift);
  if (a.product == kBFloat16) return row_kernel<kType, kBFloat16>(direction, a.shift);
  if (a.product == kFloat32) return row_kernel<kType, kFloat32>(direction, a.shift);
  return row_kernel<kType, kFloat64>(direction, a.shift);
}

RowKernel row_kernel(Direction direction, Type type, const Arithmetic& a) {
  if (type == kFloat16) return row_kernel<kFloat16>(direction, a);
  if (type == kBFloat16) return row_kernel<kBFloat16>(direction, a);
  if (type == kFloat32) return row_kernel<kFloat32>(direction, a);
  if (type != kInt8) return nullptr;
  return direction == Direction::kPack ? copy_rows<Direction::kPack> : copy_rows<Direction::kUnpack>;
}

}  // namespace
}  // namespace qpasses
