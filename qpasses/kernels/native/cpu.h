// The CPU kernels' interface. It knows nothing of Python or torch.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "isa.h"

namespace qpasses {

constexpr int kMaxRank = 8;

// One dimension of a tensor. Element i, a multiple of `tile`, starts at byte i / tile * packed_stride.
struct Axis {
  int64_t size, tile, packed_stride;
  int64_t stride = 0;        // in the unpacked tensor, in elements
  int64_t param_stride = 0;  // between the scales of neighbouring groups; 0 if they share one
  int64_t group = 1;         // how many neighbours share a scale
  bool word = false;         // four steps along it fill a 32-bit word
  bool block = false;        // four steps along it fill a 16-byte cell with words
};

// Moves every element between a strided tensor and its packed bytes. An int8 tensor is moved as it is.
struct Job {
  Direction direction;
  std::vector<Axis> axes;
  Type type;
  void* tensor;
  int8_t* packed;
  Arithmetic arithmetic;
  int8_t padding;
};

// The instruction sets that this build has and this machine runs, the fastest first.
const std::vector<const Isa*>& available_isas();

void run(const Job& job, const Isa& isa, int threads);

}  // namespace qpasses
