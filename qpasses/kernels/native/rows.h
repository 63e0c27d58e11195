// The arithmetic: rows of floats to rows of int8 and back, bit for bit as torch's quantized_decomposed ops.
#pragma once

#include <type_traits>

#include "isa.h"
#include "simd.h"

namespace qpasses {
namespace {

using enum Type;

constexpr int kStep = 16;  // the fewest elements that an operation takes; the most is kWidth

template <Type kType>
using Stored =
    std::conditional_t<kType == kInt8, int8_t, std::conditional_t<kType == kFloat32, float, uint16_t>>;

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

  QPASSES_INLINE Params(Scalar m, int8_t z)
      : multiplier(m - decltype(multiplier){}), zero_point(z + Ints{}) {}
  QPASSES_INLINE Params(const Scalar* m, const int8_t* z) : zero_point(widen(z)) {
    std::memcpy(&multiplier, m, sizeof multiplier);
  }
  QPASSES_INLINE const Params& operator()(int) const { return *this; }
};

template <Type kType, Type kProduct, Shift kShift>
struct Quantize {
  static constexpr Direction kDirection = Direction::kPack;
  using Element = Stored<kType>;
  using Param = Params<kProduct>;

  int8_t low, high;

  explicit Quantize(const Arithmetic& a) : low(a.low), high(a.high) {}

  // NaN counts as 0. Only kAfterRounding leaves the zero point still to add.
  QPASSES_INLINE static Ints rounded(Floats x, const Param& p) {
    const Floats zero_point = __builtin_convertvector(p.zero_point, Floats);
    if constexpr (kProduct == kFloat64) {
      Doubles value = __builtin_convertvector(x, Doubles) * p.multiplier;
      if (kShift != Shift::kAfterRounding) value += __builtin_convertvector(p.zero_point, Doubles);
      x = __builtin_convertvector(value + 0x1.8p52 - 0x1.8p52, Floats);  // doubles of that size are 1 apart
      return nearest(x == x ? x : kShift == Shift::kAfterRounding ? Floats{} : zero_point);
    } else {
      x *= p.multiplier;
      x = round_to<kProduct>(Floats(Ints(x) & (x == x)));
      if (kShift == Shift::kBeforeRounding) x = round_to<kProduct>(x + zero_point);
      if (kShift == Shift::kExactly) x = x + (0x1.8p23f + zero_point) - 0x1.8p23f;
      return nearest(x);
    }
  }

  // `params` is one Param for all the elements, or a function from an element's index to its Param.
  template <int kCount>
  QPASSES_INLINE void step(const Element* x, int8_t* q, const auto& params) const {
    constexpr bool kLate = kShift == Shift::kAfterRounding;
    Ints parts[kCount / kLanes];
    int16_t offset = 0;
    QPASSES_UNROLL
    for (int i = 0; i < kCount; i += kLanes) {
      Floats values = load_floats<kType>(x + i);
      if constexpr (!std::is_same_v<decltype(params), const Param&>) {
        const Param p = params(i);
        Ints part = rounded(values, p);
        if (kLate) part = (part < -256 ? -256 : part > 256 ? 256 : part) + p.zero_point;
        parts[i / kLanes] = part;
      } else {
        parts[i / kLanes] = rounded(values, params);
        if (kLate) offset = params.zero_point[0];
      }
    }
    store(q, narrow<kCount>(parts, offset, low, high));
  }
};

template <Type kType, Type kProduct>
struct Dequantize {
  static constexpr Direction kDirection = Direction::kUnpack;
  using Element = Stored<kType>;
  using Param = Params<kProduct>;

  explicit Dequantize(const Arithmetic&) {}

  template <int kCount>
  QPASSES_INLINE void step(Element* x, const int8_t* q, const auto& params) const {
    QPASSES_UNROLL
    for (int i = 0; i < kCount; i += kLanes) {
      const Param p = params(i);
      auto product =
          __builtin_convertvector(widen(q + i) - p.zero_point, decltype(p.multiplier)) * p.multiplier;
      Floats value = __builtin_convertvector(product, Floats);
      store_floats<kType>(x + i, kProduct == kType ? value : round_to<kProduct>(value));
    }
  }
};

template <Direction kWay>
struct Copy {
  static constexpr Direction kDirection = kWay;
  using Element = int8_t;
  using Param = Params<kFloat32>;

  explicit Copy(const Arithmetic&) {}

  template <int kCount>
  QPASSES_INLINE void step(auto* x, auto* q, const auto&) const {
    if constexpr (kWay == Direction::kPack) std::memcpy(q, x, kCount);
    if constexpr (kWay == Direction::kUnpack) std::memcpy(x, q, kCount);
  }
};

template <int kCount, class Op>
QPASSES_INLINE void step_ahead(const Op& op, typename Op::Element* x, int8_t* q,
                               const typename Op::Param& param, int64_t ahead) {
  constexpr int kMost = kCount < kWidth ? kCount : kWidth;
  QPASSES_UNROLL
  for (unsigned line = 0; line < kCount * sizeof *x; line += 64) prefetch(x, ahead + line);
  QPASSES_UNROLL
  for (int i = 0; i < kCount; i += kMost) op.template step<kMost>(x + i, q + i, param);
}

// A dense row with one scale. Its last step overlaps the one before, unless it may run past the end.
template <class Op>
QPASSES_INLINE void stream_row(const Op& op, typename Op::Element* x, int8_t* q,
                               const typename Op::Param& param, int64_t count, bool may_overrun,
                               int64_t ahead) {
  int64_t i = 0;
  for (const int64_t least = may_overrun ? 2 * kStep + 1 : 4 * kStep; count - i >= least; i += 4 * kStep) {
    step_ahead<4 * kStep>(op, x + i, q + i, param, ahead);
  }
  for (; i < count; i += kStep) {
    const int64_t at = may_overrun || i + kStep <= count ? i : count - kStep;
    step_ahead<kStep>(op, x + at, q + at, param, ahead);
  }
}

// Points to `count` strided values as a whole step: to themselves if they are one, else to a copy in `spare`.
template <class T>
QPASSES_INLINE const T* gather(const T* from, int64_t stride, int count, T (&spare)[kStep]) {
  if (stride == 1 && count == kStep) return from;
  for (int i = 0; i < count; ++i) spare[i] = from[i * stride];
  return spare;
}

// Any row: strided, short, or with a scale for each element.
template <class Op>
[[gnu::noinline]] void gather_row(const Op op, typename Op::Element* x, int8_t* q,
                                  const typename Op::Param::Scalar* m, const int8_t* z, const Loop along) {
  using Param = typename Op::Param;
  typename Op::Element spare_x[kStep] = {};
  typename Param::Scalar spare_m[kStep] = {};
  int8_t spare_q[kStep] = {}, spare_z[kStep] = {};
  const Param shared(*m, *z);
  for (int64_t i = 0; i < along.count; i += kStep) {
    const int count = along.count - i < kStep ? along.count - i : kStep;
    auto step = [&](auto* elements) __attribute__((always_inline)) {
      if (along.param == 0) return op.template step<kStep>(elements, spare_q, shared);
      const auto* ms = gather(m + i * along.param, along.param, count, spare_m);
      const auto* zs = gather(z + i * along.param, along.param, count, spare_z);
      op.template step<kStep>(elements, spare_q, [&](int lane) { return Param(ms + lane, zs + lane); });
    };
    if constexpr (Op::kDirection == Direction::kPack) {
      step(gather(x + i * along.tensor, along.tensor, count, spare_x));
      store_first(q + i, load<Bytes>(spare_q), count);
    } else {
      const bool in_place = along.tensor == 1 && count == kStep;
      store(spare_q, load_first(q + i, count));
      step(in_place ? x + i : spare_x);
      for (int lane = 0; !in_place && lane < count; ++lane) x[(i + lane) * along.tensor] = spare_x[lane];
    }
  }
}

template <class Op>
void convert_rows(const Rows& rows, const Arithmetic& arithmetic) {
  using Element = typename Op::Element;
  const Op op(arithmetic);
  const Loop along = rows.along, across = rows.across;
  const bool dense = along.tensor == 1 && along.param == 0;
  const int64_t overrunning = rows.adjoin ? across.count - 1 - 2 * kStep / along.count : 0;

  // Hardware prefetchers stop at each page and each gap, so ask for what comes 8 KiB on, in whichever row.
  int64_t ahead = 8192 / sizeof(Element);
  if (across.count > 1 && across.tensor > 2 * along.count && along.count < 2 * ahead) {
    ahead = (ahead / along.count + 1) * across.tensor;
  }

  auto* const tensor = reinterpret_cast<Element*>(rows.tensor);
  auto* const multipliers =
      static_cast<const typename Op::Param::Scalar*>(arithmetic.multipliers) + rows.param;
  auto* const zero_points = arithmetic.zero_points + rows.param;
  auto* const ints = rows.ints;
  ahead *= sizeof(Element);
  int64_t row = 0;
  // Rows that one step covers are common (groups, small images), and would be mostly loop overhead.
  auto single_steps = [&]<int kCount>(std::integral_constant<int, kCount>) __attribute__((always_inline)) {
    const int64_t end = along.count == kCount ? across.count : overrunning;
    typename Op::Param param(*multipliers, *zero_points);
    for (; row < end; ++row) {
      if (across.param) param = {multipliers[row * across.param], zero_points[row * across.param]};
      step_ahead<kCount>(op, tensor + row * across.tensor, ints + row * across.ints, param, ahead);
    }
  };
  if (dense && along.count <= kStep) {
    single_steps(std::integral_constant<int, kStep>());
  } else if (dense && along.count <= 2 * kStep) {
    single_steps(std::integral_constant<int, 2 * kStep>());
  } else if (dense && along.count <= 4 * kStep) {
    single_steps(std::integral_constant<int, 4 * kStep>());
  }
  for (; row < across.count; ++row) {
    Element* x = tensor + row * across.tensor;
    int8_t* q = ints + row * across.ints;
    const auto* m = multipliers + row * across.param;
    const int8_t* z = zero_points + row * across.param;
    if (dense && (row < overrunning || along.count >= kStep)) {
      stream_row(op, x, q, {*m, *z}, along.count, row < overrunning, ahead);
    } else {
      gather_row(op, x, q, m, z, along);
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
  return direction == Direction::kPack ? convert_rows<Copy<Direction::kPack>>
                                       : convert_rows<Copy<Direction::kUnpack>>;
}

}  // namespace
}  // namespace qpasses
