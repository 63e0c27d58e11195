// The Python bindings of the Vulkan host. Whatever may wait does so without the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "device.h"

namespace nb = nanobind;

namespace qpasses {
namespace {

using Dense = nb::ndarray<nb::device::cpu, nb::c_contig>;

// The result keeps the tensor alive, and lets go of it last.
std::shared_ptr<Memory> borrow(Device& device, const Dense& tensor) {
  struct Loan {
    Dense tensor;
    std::shared_ptr<Memory> memory;
  };
  const std::shared_ptr<Loan> loan(new Loan{tensor, device.borrow(tensor.data(), tensor.nbytes())});
  return loan->memory ? std::shared_ptr<Memory>(loan, loan->memory.get()) : nullptr;
}

}  // namespace

void bind_vulkan(nb::module_& m) {
  using Windows = std::array<Window, 4>;
  const auto without_gil = nb::call_guard<nb::gil_scoped_release>();

  m.def("vulkan_devices", [] {
    std::vector<std::tuple<std::string, int>> devices;
    for (VkPhysicalDevice physical : physical_devices()) {
      VkPhysicalDeviceProperties properties;
      vkGetPhysicalDeviceProperties(physical, &properties);
      devices.emplace_back(properties.deviceName, properties.deviceType);
    }
    return devices;
  });
  m.def("open_device", [](size_t index, bool share_memory) {
    return Device::open(physical_devices().at(index), share_memory);
  });

  nb::class_<Memory>(m, "Memory").def_ro("offset", &Memory::offset);
  nb::class_<Pipeline>(m, "Pipeline");
  nb::class_<Device>(m, "Device")
      .def_prop_ro("lost", &Device::lost)
      .def_prop_ro("max_extent", [](const Device& d) { return d.limits().maxImageDimension3D; })
      .def_prop_ro("max_groups", [](const Device& d) { return d.limits().maxComputeWorkGroupCount[0]; })
      .def_prop_ro("max_window", [](const Device& d) { return d.limits().maxStorageBufferRange; })
      .def(
          "buffer", [](Device& d, size_t bytes) { return d.buffer(bytes); }, without_gil)
      .def("image", &Device::image, without_gil)
      .def("borrow", borrow, without_gil)
      .def(
          "write",
          [](Device& d, const Memory& to, const Dense& tensor) {
            d.transfer(to, tensor.data(), tensor.nbytes(), true);
          },
          without_gil)
      .def(
          "read",
          [](Device& d, const Memory& from, const Dense& tensor) {
            d.transfer(from, tensor.data(), tensor.nbytes(), false);
          },
          without_gil)
      .def("pipeline",
           [](Device& d, const nb::bytes& spirv, const std::vector<uint32_t>& constants) {
             std::vector<uint32_t> words(spirv.size() / 4);
             std::memcpy(words.data(), spirv.data(), 4 * words.size());
             nb::gil_scoped_release release;
             return d.pipeline(words, constants);
           })
      .def("run", [](Device& d, const Pipeline& pipeline, const Memory& floats, const Windows& float_windows,
                     const Memory& words, const Windows& word_windows, const nb::bytes& push, uint32_t groups,
                     int times) {
        const Dispatch dispatch{
            pipeline, floats, words, float_windows, word_windows, {push.c_str(), push.size()}, groups};
        nb::gil_scoped_release release;
        d.run(dispatch, times);
      });
}

}  // namespace qpasses
