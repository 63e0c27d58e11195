// Prints a digest of what the CPU kernels write for each of many seeded jobs, and fails if instruction sets
// differ.
//
// pytest holds the native build to torch. Any other compiler or processor is held to that build by this
// output.
#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <limits>
#include <random>

#include "cpu.h"

using namespace qpasses;

namespace {

std::mt19937 generator;  // its raw output is the same everywhere; that of the standard distributions is not

int below(int bound) { return generator() % bound; }

std::vector<int> random_order() {
  std::vector<int> order = {0, 1, 2, 3};
  for (int i = 1; i < 4; ++i) std::swap(order[i], order[below(i + 1)]);
  return order;
}

uint64_t digest(const std::vector<int8_t>& bytes) {
  uint64_t hash = 0xCBF29CE484222325;
  for (uint8_t byte : bytes) hash = (hash ^ byte) * 0x100000001B3;
  return hash;
}

// Half-precision values of every kind; float32 ties and their neighbours, with special values among them.
void fill(int8_t* to, Type type, float scale) {
  constexpr float kSpecial[] = {std::numeric_limits<float>::infinity(),
                                std::numeric_limits<float>::quiet_NaN(), 3e9f};
  uint32_t bits = generator();
  if (type == Type::kFloat32) {
    const float value = below(20) ? below(300) * 0.5f * scale : kSpecial[below(3)];
    std::memcpy(&bits, &value, 4);
    bits += below(2);
    bits ^= uint32_t(below(2)) << 31;
  } else if (type == Type::kBFloat16 && below(8)) {
    bits = (bits & 0x83FF) + 0x3E00;
  }
  std::memcpy(to, &bits, type == Type::kFloat32 ? 4 : 2);
}

bool check_one_job() {
  std::vector<Axis> axes(4);
  const int word = below(4), block = below(2) ? (word + 1 + below(3)) % 4 : -1;
  const bool nibbles = block >= 0 && below(4) == 0;
  int64_t elements = 1, bytes = block < 0 ? 4 : 16, params = 1;
  for (int d : random_order()) {
    axes[d].size = 1 + below(elements > 2000 || below(2) ? 5 : 80);
    if (nibbles && d != word && d != block) axes[d].size = 1;  // nibbles are for matrices
    axes[d].stride = elements;
    elements *= axes[d].size;
  }
  for (int d : random_order()) {
    Axis& axis = axes[d];
    axis.word = d == word;
    axis.block = d == block;
    axis.tile = axis.block && nibbles ? 8 : axis.word || axis.block ? 4 : 1;
    axis.packed_stride = bytes;
    bytes *= (axis.size + axis.tile - 1) / axis.tile;
    if (below(4) == 0) axis.param_stride = params, params *= axis.size;
  }

  const Type type = Type(1 + below(3)), product = std::array{type, Type::kFloat32, Type::kFloat64}[below(3)];
  const Shift shift = Shift(below(product == Type::kFloat64 ? 2 : 3));
  const int high = nibbles ? 7 : 127;
  const float multiplier = 0.25f * (1 + below(40));
  const std::vector<float> singles(params, multiplier);
  const std::vector<double> doubles(params, multiplier);
  std::vector<int8_t> zero_points(params);
  for (int8_t& zero_point : zero_points) zero_point = below(2 * high) - high;
  const void* multipliers =
      product == Type::kFloat64 ? static_cast<const void*>(doubles.data()) : singles.data();
  const Arithmetic arithmetic{product, multipliers, zero_points.data(), shift, -high - 1, high};

  const int itemsize = type == Type::kFloat32 ? 4 : 2;
  std::vector<int8_t> source(elements * itemsize);
  for (int64_t i = 0; i < elements; ++i) fill(&source[i * itemsize], type, 1 / multiplier);

  std::vector<std::array<uint64_t, 3>> results;
  for (const Isa* isa : available_isas()) {
    std::vector<int8_t> packed(bytes), floats(source.size()), ints(elements);
    run({Direction::kPack, axes, type, source.data(), packed.data(), arithmetic, zero_points[0]}, *isa, 1);
    run({Direction::kUnpack, axes, type, floats.data(), packed.data(), arithmetic, 0}, *isa, 1);
    run({Direction::kUnpack, axes, Type::kInt8, ints.data(), packed.data(), arithmetic, 0}, *isa, 1);
    results.push_back({digest(packed), digest(floats), digest(ints)});
  }
  for (unsigned long long hash : results[0]) std::printf("%016llx ", hash);
  std::puts("");
  return std::ranges::count(results, results[0]) == std::ssize(results);
}

}  // namespace

int main() {
  for (const Isa* isa : available_isas()) std::fprintf(stderr, "%s ", isa->name);
  int failures = 0;
  for (int job = 0; job < 3000; ++job) failures += !check_one_job();
  std::fprintf(stderr, "- jobs on which they differ: %d\n", failures);
  return failures != 0;
}
