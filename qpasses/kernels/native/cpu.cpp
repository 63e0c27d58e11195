// Walks a tensor in boxes that fit the cache. Each box passes through an int8 scratch in two stages:
//
//   tensor  <- rows.h: any type, strides and granularity ->  scratch  <- tiles.h: any layout ->  packed bytes
//
// So no kernel knows both an arithmetic and a layout, and both sides are visited in long runs.
#include "cpu.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <functional>
#include <memory>
#include <numeric>
#include <span>
#include <stdexcept>
#include <system_error>
#include <thread>

namespace qpasses {
namespace {

constexpr int64_t kSmallestBox = 32 << 10;  // elements that repay the planning of a box
constexpr int64_t kLargestBox = 256 << 10;  // elements that stay in a second-level cache
constexpr int64_t kUncachedOutput = 4
                                    << 20;  // elements whose input pushes their output from the cache anyway
constexpr int64_t kElementsPerThread = 1 << 20;  // less is done before a new thread has started

using Index = std::array<int64_t, kMaxRank>;

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
int64_t packed_offset(const Axis& axis, int64_t i) { return i / axis.tile * axis.packed_stride; }

int64_t count_elements(const std::vector<Axis>& axes) {
  return std::transform_reduce(axes.begin(), axes.end(), int64_t{1}, std::multiplies(),
                               std::mem_fn(&Axis::size));
}

// A loop nest, the innermost loop first. A loop that only continues the one inside it is merged into it.
class Nest {
 public:
  void add(const Loop& loop) {
    if (depth_ > 0 && loop.count == 1) return;
    Loop& last = loops_[std::max(depth_ - 1, 0)];
    if (depth_ > 0 && loop.tensor == last.count * last.tensor && loop.ints == last.count * last.ints &&
        loop.param == last.count * last.param && loop.packed == last.count * last.packed) {
      last.count *= loop.count;
    } else {
      loops_[depth_++] = loop;
    }
  }

  Loop operator[](int level) const { return level < depth_ ? loops_[level] : Loop{1, 0, 0, 0, 0}; }

  // Runs all but the `inner` innermost loops, and gives `body` the offsets at which those start.
  template <class Body>
  void run(int inner, const Loop& at, Body body, int done = 0) const {
    if (depth_ - done <= inner) return body(at);
    const Loop& loop = loops_[depth_ - done - 1];
    for (int64_t i = 0; i < loop.count; ++i) {
      run(inner,
          {0, at.tensor + i * loop.tensor, at.ints + i * loop.ints, at.param + i * loop.param,
           at.packed + i * loop.packed},
          body, done + 1);
    }
  }

 private:
  Loop loops_[kMaxRank + 1];
  int depth_ = 0;
};

// The same elements on fewer axes, the one that is densest in the tensor first.
std::vector<Axis> simplify(std::vector<Axis> axes) {
  std::ranges::sort(axes, {},
                    [](const Axis& a) { return a.size > 1 && a.stride > 0 ? a.stride : INT64_MAX - a.size; });
  std::vector<Axis> merged;
  merged.reserve(axes.size());
  for (const Axis& axis : axes) {
    if (axis.size == 1 && !axis.word && !axis.block) continue;
    auto whole_tiles = [](const Axis& a) { return a.group == 1 && a.size % a.tile == 0; };
    if (Axis* inner = merged.empty() ? nullptr : &merged.back();
        inner && whole_tiles(*inner) && axis.group == 1 && axis.tile == 1 && !axis.word &&
        axis.stride == inner->size * inner->stride &&
        axis.param_stride == inner->size * inner->param_stride &&
        axis.packed_stride == packed_offset(*inner, inner->size)) {
      inner->size *= axis.size;
    } else {
      merged.push_back(axis);
    }
  }
  return merged;
}

class Walk {
 public:
  Walk(const Job& job, const Isa& isa) : job_(job), axes_(simplify(job.axes)), rank_(axes_.size()) {
    std::iota(packed_order_.begin(), packed_order_.end(), 0);
    std::ranges::sort(packed_order_.begin(), packed_order_.begin() + rank_, {},
                      [&](int d) { return axes_[d].packed_stride; });
    uncached_ = job.direction == Direction::kPack && count_elements(axes_) >= kUncachedOutput;
    choose_weave();
    choose_box();
    row_kernel_ = isa.row_kernel(job.direction, job.type, job.arithmetic);
    tile_kernel_ = isa.tile_kernel(job.direction, weave_);
    if (!row_kernel_) throw std::invalid_argument("No kernel has this type and arithmetic.");
  }

  int64_t boxes() const { return boxes_; }
  int64_t scratch_bytes() const { return direct_ ? 0 : scratch_bytes_ + 16; }

  void move_box(int64_t number, int8_t* scratch) const {
    Index start, extent;
    int8_t* packed = job_.packed;
    for (int d = 0; d < rank_; ++d) {
      const int64_t count = ceil_div(axes_[d].size, box_[d]);
      start[d] = number % count * box_[d];
      extent[d] = std::min(box_[d], axes_[d].size - start[d]);
      packed += packed_offset(axes_[d], start[d]);
      number /= count;
    }
    if (job_.direction == Direction::kPack) {
      move_rows(start, extent, direct_ ? packed : scratch);
      direct_ ? pad_rows(extent, packed) : move_tiles(extent, scratch, packed);
    } else {
      if (!direct_) move_tiles(extent, scratch, packed);
      move_rows(start, extent, direct_ ? packed : scratch);
    }
  }

 private:
  // Rows run along axis 0. A cell is 4 steps along `block_` by 4 along `word_`, or 16 if they are one axis.
  void choose_weave() {
    auto find = [&](auto test) -> int { return std::ranges::find_if(axes_, test) - axes_.begin(); };
    word_ = find([](const Axis& a) { return a.word; });
    block_ = find([](const Axis& a) { return a.block; });
    if (block_ == rank_ && axes_[word_].tile == 4) {
      block_ = find([](const Axis& a) { return a.packed_stride == 4 && a.size > a.tile; });
    }
    if (block_ == rank_) block_ = word_;
    span_.fill(1);
    span_[word_] = 4;
    span_[block_] = block_ == word_ ? 16 : std::max<int64_t>(4, axes_[block_].tile);
    span_[0] = 16;
    const bool nibbles = axes_[block_].tile == 8;
    if (nibbles && rank_ > 2) throw std::invalid_argument("Only a matrix is packed in nibbles.");
    if (word_ == 0) {
      weave_ = block_ == 0 ? Weave::kCopy : nibbles ? Weave::kWordNibbles : Weave::kWords;
    } else {
      weave_ = block_ != 0 ? Weave::kTranspose : nibbles ? Weave::kByteNibbles : Weave::kBytes;
    }
    // Short padded rows are better converted together, and then spread out.
    direct_ = weave_ == Weave::kCopy && (axes_[0].size % axes_[0].tile == 0 || axes_[0].size > 16);
  }

  // Grows one tile, by turns along the packed bytes and along the tensor's memory, so that both come in runs.
  void choose_box() {
    for (int d = 0; d < rank_; ++d) box_[d] = std::min(span_[d], axes_[d].size);
    auto grow = [&](int d, int64_t wanted, int64_t volume) {
      const int64_t others =
          std::reduce(box_.begin(), box_.begin() + rank_, int64_t{1}, std::multiplies()) / box_[d];
      const int64_t most = std::max(box_[d], std::min(wanted, volume / others));
      const int64_t even = ceil_div(axes_[d].size, ceil_div(axes_[d].size, most));
      box_[d] = std::min(axes_[d].size, round_up(even, span_[d]));
    };
    auto grow_packed_runs = [&](int64_t bytes) {
      for (int d : std::span(packed_order_.data(), rank_)) {
        grow(d, bytes / axes_[d].packed_stride * axes_[d].tile, kLargestBox);
      }
    };
    grow_packed_runs(256);
    for (int64_t d = 0, run = 1; d < rank_; run *= axes_[d++].size) grow(d, 4096 / run, kLargestBox);
    grow_packed_runs(1024);
    for (int d = 0; d < rank_; ++d) grow(d, axes_[d].size, kSmallestBox);

    for (int d = 0; d < rank_; ++d) {
      if (scratch_bytes_ % 512 == 0) scratch_bytes_ += 64;  // such rows would compete for the same cache sets
      ints_stride_[d] = direct_ && d > 0 ? axes_[d].packed_stride : scratch_bytes_;
      scratch_bytes_ *= box_[d];
      boxes_ *= ceil_div(axes_[d].size, box_[d]);
    }
  }

  // Completes the last word of each row that ends inside one.
  void pad_rows(const Index& extent, int8_t* packed) const {
    const int64_t missing = round_up(extent[0], axes_[0].tile) - extent[0];
    if (missing == 0) return;
    Nest nest;
    for (int d = 1; d < rank_; ++d) {
      if (extent[d] > 1) nest.add({extent[d], 0, 0, 0, axes_[d].packed_stride});
    }
    nest.run(1, {}, [&](const Loop& at) {
      const Loop rows = nest[0];
      const int8_t padding[2] = {job_.padding, job_.padding};
      int8_t* const ends = packed + at.packed + extent[0];
      for (int64_t i = 0; i < rows.count; ++i) {
        if (missing > 1) std::memcpy(ends + i * rows.packed, padding, 2);
        if (missing != 2) ends[i * rows.packed + missing - 1] = padding[0];
      }
    });
  }

  // Cuts the box where it starts or ends inside a group, so that groups are one more level of the nest.
  void move_rows(Index start, Index extent, int8_t* ints) const {
    const int g = std::ranges::max_element(axes_, {}, &Axis::group) - axes_.begin();
    const int64_t group = axes_[g].group, end = start[g] + extent[g];
    for (; start[g] < end; start[g] += extent[g], ints += extent[g] * ints_stride_[g]) {
      const int64_t left = end - start[g], phase = start[g] % group;
      extent[g] = phase == 0 && left >= group ? left - left % group : std::min(left, group - phase);
      Nest nest;
      Loop at{};
      for (int d = 0; d < rank_; ++d) {
        const Axis& axis = axes_[d];
        const int64_t shared = std::min(axis.group, extent[d]);
        if (axis.group > 1) nest.add({shared, axis.stride, ints_stride_[d], 0, 0});
        nest.add({extent[d] / shared, shared * axis.stride, shared * ints_stride_[d], axis.param_stride, 0});
        at.tensor += start[d] * axis.stride;
        at.param += start[d] / axis.group * axis.param_stride;
      }
      const int element = job_.type == Type::kInt8 ? 1 : job_.type == Type::kFloat32 ? 4 : 2;
      const Loop along = nest[0], across = nest[1];
      const int64_t pitch =
          direct_ && along.count == axes_[0].size ? round_up(along.count, axes_[0].tile) : along.count;
      const bool adjoin = across.tensor == along.count && across.ints == pitch;
      nest.run(2, at, [&](const Loop& here) {
        char* tensor = static_cast<char*>(job_.tensor) + here.tensor * element;
        row_kernel_({tensor, ints + here.ints, here.param, along, across, adjoin}, job_.arithmetic);
      });
    }
  }

  // Each axis has whole tiles and perhaps a partial one. Each choice among those is a nest of like tiles.
  void move_tiles(const Index& extent, int8_t* ints, int8_t* packed) const {
    unsigned ragged = 0;
    for (int d = 0; d < rank_; ++d) ragged |= unsigned(extent[d] % span_[d] != 0) << d;
    for (unsigned partial = 0;; partial = (partial - ragged) & ragged) {
      Nest nest;
      Loop at{};
      Index size = span_;
      bool empty = false;
      for (int i = 0; i < rank_; ++i) {
        const int d = packed_order_[i];
        const int64_t count = extent[d] / span_[d], whole = count * span_[d];
        if (partial >> d & 1) {
          size[d] = extent[d] - whole;
          at.ints += whole * ints_stride_[d];
          at.packed += packed_offset(axes_[d], whole);
        } else if (count > 1) {
          nest.add({count, 0, span_[d] * ints_stride_[d], 0, packed_offset(axes_[d], span_[d])});
        } else {
          empty |= count == 0;
        }
      }
      if (!empty) {
        Tiles tiles = describe_tile(size);
        tiles.whole = partial == 0;
        for (int level = 0; level < 3; ++level) tiles.loops[level] = nest[level];
        const bool lines = uncached_ && nest[0].packed == 16 && nest[0].count % 4 == 0 &&
                           (tiles.cell_step | nest[1].packed | nest[2].packed) % 64 == 0;
        nest.run(3, at, [&](const Loop& here) {
          tiles.ints = ints + here.ints;
          tiles.packed = packed + here.packed;
          tiles.stream = lines && reinterpret_cast<uintptr_t>(tiles.packed) % 64 == 0;
          tile_kernel_(tiles);
        });
      }
      if (partial == ragged) return;
    }
  }

  // Where the pieces and cells of a tile lie, if `size` of it is inside the tensor.
  Tiles describe_tile(const Index& size) const {
    Tiles tiles{};
    tiles.padding = job_.padding;
    const int64_t words = block_ == 0 || block_ == word_ ? 1 : size[block_];
    for (int64_t i = 0; i < words; ++i) {
      for (int64_t j = 0; j < (word_ == 0 ? 1 : size[word_]); ++j) {
        const int64_t piece = word_ == 0 ? i : 4 * i + j;
        tiles.piece_offset[piece] = i * ints_stride_[block_] + j * ints_stride_[word_];
        tiles.piece_bytes[piece] = size[0];
      }
    }
    const int64_t columns = weave_ == Weave::kCopy        ? 16
                            : weave_ == Weave::kTranspose ? 1
                                                          : std::max<int64_t>(4, axes_[0].tile);
    const int64_t padded = round_up(size[block_], axes_[block_].tile);
    tiles.cell_step = packed_offset(axes_[0], columns);
    for (int64_t cell = 0; cell * columns < size[0]; ++cell) {
      const int64_t left = block_ == 0 ? padded - cell * columns : padded;
      tiles.cell_bytes[cell] = std::min<int64_t>(16, block_ == word_ ? left : 4 * left);
    }
    return tiles;
  }

  const Job& job_;
  const std::vector<Axis> axes_;
  const int rank_;
  std::array<int, kMaxRank> packed_order_;
  int word_, block_;
  Weave weave_;
  bool uncached_;
  bool direct_;  // the packed bytes are themselves int8 rows, so no scratch is needed
  Index span_, box_, ints_stride_;
  int64_t boxes_ = 1, scratch_bytes_ = 1;
  RowKernel row_kernel_;
  TileKernel tile_kernel_;
};

}  // namespace

const std::vector<const Isa*>& available_isas() {
  static const std::vector<const Isa*> isas = [] {
    std::vector<const Isa*> found;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      found.push_back(&avx512);
    }
    // Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&avx2);
#endif
    found.push_back(&baseline);
    return found;
  }();
  return isas;
}

void run(const Job& job, const Isa& isa, int threads) {
  const int64_t elements = count_elements(job.axes);
  if (elements == 0) return;
  const Walk walk(job, isa);
  const int64_t workers = std::clamp<int64_t>(elements / kElementsPerThread, 1, std::max(threads, 1));
  const int64_t stride = round_up(walk.scratch_bytes(), 64), batch = ceil_div(walk.boxes(), 8 * workers);
  const std::unique_ptr<int8_t[]> memory(new int8_t[workers * stride + 64]);
  int8_t* scratch = memory.get() + (-reinterpret_cast<uintptr_t>(memory.get()) & 63);

  std::atomic<int64_t> next = 0;
  auto work = [&](int64_t worker) {
    for (int64_t first; (first = next.fetch_add(batch)) < walk.boxes();) {
      const int64_t last = std::min(first + batch, walk.boxes());
      for (int64_t box = first; box < last; ++box) walk.move_box(box, scratch + worker * stride);
    }
  };
  // Threads last for one call, so none spins between calls or goes missing after a fork.
  std::vector<std::thread> helpers;
  helpers.reserve(workers - 1);
  try {
    for (int64_t worker = 1; worker < workers; ++worker) helpers.emplace_back(work, worker);
  } catch (const std::system_error&) {
    // Those that did start take the whole job.
  }
  work(0);
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace qpasses
