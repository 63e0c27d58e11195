// The Python bindings of the CPU kernels. Tensors arrive as DLPack capsules, so nothing links libtorch.
//
// Python checks what users give. The checks here only keep a mistake in Python from becoming a wild access.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include <atomic>
#include <stdexcept>

#include "cpu.h"
#include "device.h"

namespace nb = nanobind;

namespace qpasses {

void bind_vulkan(nb::module_& module);

namespace {

using Array = nb::ndarray<nb::device::cpu>;
using Dense = nb::ndarray<nb::device::cpu, nb::c_contig>;

std::atomic<const Isa*> chosen_isa;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

struct Geometry {
  std::vector<Axis> axes;
  size_t bytes;

  Geometry(const std::vector<std::tuple<int64_t, int64_t, int64_t>>& dims, size_t word, int block,
           size_t nbytes)
      : bytes(nbytes) {
    require(dims.size() <= kMaxRank && word < dims.size() && block < int(dims.size()), "Bad geometry.");
    for (auto [size, tile, stride] : dims) axes.push_back({size, tile, stride});
    axes[word].word = true;
    if (block >= 0) axes[block].block = true;
  }
};

// An Arithmetic, and the owner of what it points to.
struct Parameters {
  Arithmetic arithmetic;
  int8_t padding = 0;
  float multiplier = 1;
  int8_t zero_point = 0;
  Array multipliers, zero_points;  // with the same shape and strides
};

Type type_of(const Array& array) {
  using Code = nb::dlpack::dtype_code;
  const nb::dlpack::dtype type = array.dtype();
  if (type == nb::dtype<float>()) return Type::kFloat32;
  if (type == nb::dtype<int8_t>()) return Type::kInt8;
  require(type.bits == 16 && (Code(type.code) == Code::Float || Code(type.code) == Code::Bfloat),
          "Bad dtype.");
  return Code(type.code) == Code::Float ? Type::kFloat16 : Type::kBFloat16;
}

// Faulting in a fresh output 4 KiB at a time costs several times more than filling it.
void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(data), first = (address + kPage - 1) & -kPage;
  if (bytes >= 2 * kPage)
    madvise(reinterpret_cast<void*>(first), (address + bytes - first) & -kPage, MADV_HUGEPAGE);
#endif
}

template <Direction kDirection>
void move(const Geometry& geometry, const Array& tensor, const Dense& packed, const Parameters& p,
          int threads) {
  Job job{kDirection,   geometry.axes, type_of(tensor), tensor.data(), static_cast<int8_t*>(packed.data()),
          p.arithmetic, p.padding};
  require(packed.nbytes() == geometry.bytes && tensor.ndim() <= job.axes.size(), "Sizes do not match.");
  if (geometry.bytes == 0) return;
  require(job.tensor && job.packed, "A tensor has no memory.");
  const bool blocks = p.multipliers.is_valid();
  require(!blocks || p.multipliers.ndim() == tensor.ndim(), "Scales have the wrong rank.");
  job.arithmetic.multipliers = blocks ? p.multipliers.data() : &p.multiplier;
  job.arithmetic.zero_points = blocks ? static_cast<int8_t*>(p.zero_points.data()) : &p.zero_point;
  const size_t missing = job.axes.size() - tensor.ndim();
  for (size_t d = 0; d < tensor.ndim(); ++d) {
    Axis& axis = job.axes[missing + d];
    require(axis.size == int64_t(tensor.shape(d)), "Shapes do not match.");
    axis.stride = tensor.stride(d);
    if (const int64_t count = blocks ? p.multipliers.shape(d) : 1; count != 1) {
      require(count == axis.size || (count && axis.size % count == 0 && d + 1 == tensor.ndim()),
              "Bad groups.");
      axis.group = axis.size / count;
      axis.param_stride = p.multipliers.stride(d);
    }
  }
  nb::gil_scoped_release release;
  if (kDirection == Direction::kPack) prefer_huge_pages(job.packed, packed.nbytes());
  if (kDirection == Direction::kUnpack) prefer_huge_pages(job.tensor, tensor.nbytes());
  run(job, *chosen_isa, threads);
}

}  // namespace
}  // namespace qpasses

NB_MODULE(_native, m) {
  using namespace qpasses;
  nb::set_leak_warnings(false);  // Python's caches hold our objects until exit

  nb::enum_<Type>(m, "Type")
      .value("FLOAT16", Type::kFloat16)
      .value("BFLOAT16", Type::kBFloat16)
      .value("FLOAT32", Type::kFloat32)
      .value("FLOAT64", Type::kFloat64);
  nb::enum_<Shift>(m, "Shift")
      .value("AFTER_ROUNDING", Shift::kAfterRounding)
      .value("BEFORE_ROUNDING", Shift::kBeforeRounding)
      .value("EXACTLY", Shift::kExactly);
  nb::class_<Geometry>(m, "Geometry")
      .def(nb::init<const std::vector<std::tuple<int64_t, int64_t, int64_t>>&, size_t, int, size_t>());
  nb::class_<Parameters>(m, "Parameters");

  m.def("per_tensor", [](float multiplier, int8_t zero_point, int8_t low, int8_t high, int8_t padding) {
    return Parameters{{Type::kFloat32, nullptr, nullptr, Shift::kAfterRounding, low, high},
                      padding,
                      multiplier,
                      zero_point,
                      {},
                      {}};
  });
  m.def("per_block", [](Array multipliers, Array zero_points, int8_t low, int8_t high, Type product,
                        Shift shift) {
    require(multipliers.dtype() == (product == Type::kFloat64 ? nb::dtype<double>() : nb::dtype<float>()) &&
                zero_points.dtype() == nb::dtype<int8_t>() && multipliers.size() == zero_points.size(),
            "Bad parameters.");
    return Parameters{{product, nullptr, nullptr, shift, low, high}, 0, 1, 0, multipliers, zero_points};
  });
  m.def("pack", move<Direction::kPack>);
  m.def("unpack", move<Direction::kUnpack>);

  chosen_isa = available_isas().front();
  m.def("isas", [] {
    nb::list names;
    for (const Isa* isa : available_isas()) names.append(isa->name);
    return names;
  });
  m.def("use_isa", [](const char* name) {
    for (const Isa* isa : available_isas()) {
      if (std::string_view(isa->name) == name) return chosen_isa.store(isa);
    }
    throw std::invalid_argument("This machine lacks that instruction set.");
  });

  bind_vulkan(m);

  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    auto raise = [](const char* message) {
      PyErr_SetString(nb::module_::import_("qpasses.errors").attr("QPassesError").ptr(), message);
    };
    try {
      std::rethrow_exception(thrown);
    } catch (const VulkanError& error) {
      raise(error.what());
    } catch (const std::bad_alloc&) {
      raise("The kernels ran out of memory.");
    }
  });
}
