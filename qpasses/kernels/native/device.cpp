// Opening a device, building pipelines, and submitting work.
#include "device.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace qpasses {
namespace {

constexpr uint32_t kPushConstantBytes = 128;  // what every device has

pid_t driver_process;

// The two calls by which Vulkan lists anything.
template <class T, class List, class... Args>
std::vector<T> enumerate(List list, Args... args) {
  uint32_t count = 0;
  list(args..., &count, nullptr);
  std::vector<T> items(count);
  list(args..., &count, items.data());
  items.resize(count);
  return items;
}

void barrier(VkCommandBuffer commands, VkPipelineStageFlags stage, VkAccessFlags access) {
  const VkMemoryBarrier barrier{.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                                .srcAccessMask = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT,
                                .dstAccessMask = access};
  vkCmdPipelineBarrier(commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT, stage,
                       0, 1, &barrier, 0, nullptr, 0, nullptr);
}

void wait_for_earlier_work(VkCommandBuffer commands) {
  barrier(commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT,
          VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_READ_BIT |
              VK_ACCESS_TRANSFER_WRITE_BIT);
}

}  // namespace

const std::vector<VkPhysicalDevice>& physical_devices() {
  static const std::vector<VkPhysicalDevice> devices = []() -> std::vector<VkPhysicalDevice> {
    driver_process = getpid();
    const VkApplicationInfo application{.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                        .pEngineName = "qpasses",
                                        .apiVersion = VK_API_VERSION_1_1};
    const VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                    .pApplicationInfo = &application};
    VkInstance instance;  // kept until the process ends
    if (gladLoaderLoadVulkan(nullptr, nullptr, nullptr) < GLAD_MAKE_VERSION(1, 1) ||
        vkCreateInstance(&info, nullptr, &instance) != VK_SUCCESS ||
        !gladLoaderLoadVulkan(instance, nullptr, nullptr)) {
      return {};
    }
    return enumerate<VkPhysicalDevice>(vkEnumeratePhysicalDevices, instance);
  }();
  if (getpid() != driver_process) {
    throw VulkanError(
        "Vulkan was in use when this process was forked. Start workers with the 'spawn' method.");
  }
  return devices;
}

bool Device::usable_here() { return getpid() == driver_process; }

void Device::check(VkResult result, const char* action) {
  if (result == VK_SUCCESS) return;
  std::string cause = "VkResult " + std::to_string(result) + ".";
  if (result == VK_ERROR_DEVICE_LOST) {
    lost_ = true;
    cause = "the device was lost, and its data with it. The next call from host tensors opens it again.";
  } else if (result == VK_ERROR_OUT_OF_DEVICE_MEMORY || result == VK_ERROR_OUT_OF_HOST_MEMORY ||
             result == VK_ERROR_TOO_MANY_OBJECTS) {
    cause = "out of memory. Split the tensor, or release results that are still on the device.";
  }
  throw VulkanError(std::string("Vulkan failed to ") + action + ": " + cause);
}

std::shared_ptr<Device> Device::open(VkPhysicalDevice physical, bool share_memory) {
  std::shared_ptr<Device> device(new Device);  // so that the destructor undoes half a creation
  device->create_device(physical, share_memory);
  device->create_layouts();
  return device;
}

void Device::create_device(VkPhysicalDevice physical, bool share_memory) {
  const auto extensions =
      enumerate<VkExtensionProperties>(vkEnumerateDeviceExtensionProperties, physical, nullptr);
  const char* borrowing = VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME;
  const bool can_borrow = std::ranges::any_of(
      extensions, [&](const auto& e) { return !std::strcmp(e.extensionName, borrowing); });

  VkPhysicalDeviceExternalMemoryHostPropertiesEXT host{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_EXTERNAL_MEMORY_HOST_PROPERTIES_EXT};
  VkPhysicalDeviceMaintenance3Properties sizes{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_3_PROPERTIES,
      .pNext = can_borrow ? &host : nullptr};
  VkPhysicalDeviceProperties2 properties{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2,
                                         .pNext = &sizes};
  vkGetPhysicalDeviceProperties2(physical, &properties);
  vkGetPhysicalDeviceMemoryProperties(physical, &memory_types_);
  limits_ = properties.properties.limits;
  largest_allocation_ = sizes.maxMemoryAllocationSize;
  shares_memory_ =
      share_memory && (properties.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU ||
                       properties.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU);
  borrow_alignment_ = shares_memory_ ? host.minImportedHostPointerAlignment : 0;

  const auto families =
      enumerate<VkQueueFamilyProperties>(vkGetPhysicalDeviceQueueFamilyProperties, physical);
  const uint32_t family =
      std::ranges::find_if(families, [](const auto& f) { return f.queueFlags & VK_QUEUE_COMPUTE_BIT; }) -
      families.begin();
  const float priority = 1;
  const VkDeviceQueueCreateInfo queue{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                      .queueFamilyIndex = family,
                                      .queueCount = 1,
                                      .pQueuePriorities = &priority};
  const VkPhysicalDevice16BitStorageFeatures halves{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_16BIT_STORAGE_FEATURES, .storageBuffer16BitAccess = VK_TRUE};
  const VkDeviceCreateInfo info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                .pNext = &halves,
                                .queueCreateInfoCount = 1,
                                .pQueueCreateInfos = &queue,
                                .enabledExtensionCount = borrow_alignment_ ? 1u : 0u,
                                .ppEnabledExtensionNames = &borrowing};
  const bool able = properties.properties.apiVersion >= VK_API_VERSION_1_1 && family < families.size() &&
                    limits_.maxPerStageDescriptorStorageBuffers >= 8;
  VkDevice created;
  const VkResult result =
      able ? vkCreateDevice(physical, &info, nullptr, &created) : VK_ERROR_FEATURE_NOT_PRESENT;
  if (result == VK_ERROR_FEATURE_NOT_PRESENT) {
    throw VulkanError(std::string(properties.properties.deviceName) +
                      " cannot run the shaders. They need Vulkan 1.1 compute, 8 storage buffers and "
                      "storageBuffer16BitAccess. Choose another device.");
  }
  check(result, "open the device");
  device_ = created;
  vkGetDeviceQueue(device_, family, 0, &queue_);

  const VkCommandPoolCreateInfo pool{.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                     .queueFamilyIndex = family};
  check(vkCreateCommandPool(device_, &pool, nullptr, &command_pool_), "create a command pool");
  const VkCommandBufferAllocateInfo commands{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                             .commandPool = command_pool_,
                                             .commandBufferCount = 1};
  check(vkAllocateCommandBuffers(device_, &commands, &commands_), "allocate a command buffer");
  const VkFenceCreateInfo fence{.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
  check(vkCreateFence(device_, &fence, nullptr, &fence_), "create a fence");
}

void Device::create_layouts() {
  const VkDescriptorSetLayoutBinding bindings[] = {
      {0, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 4, VK_SHADER_STAGE_COMPUTE_BIT},
      {1, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 4, VK_SHADER_STAGE_COMPUTE_BIT},
      {2, VK_DESCRIPTOR_TYPE_STORAGE_IMAGE, 1, VK_SHADER_STAGE_COMPUTE_BIT}};
  const VkDescriptorSetLayoutCreateInfo set_layout{
      .sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO, .bindingCount = 3, .pBindings = bindings};
  check(vkCreateDescriptorSetLayout(device_, &set_layout, nullptr, &set_layout_),
        "create a descriptor layout");
  const VkDescriptorPoolSize sizes[] = {{VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 8},
                                        {VK_DESCRIPTOR_TYPE_STORAGE_IMAGE, 1}};
  const VkDescriptorPoolCreateInfo descriptor_pool{.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO,
                                                   .maxSets = 1,
                                                   .poolSizeCount = 2,
                                                   .pPoolSizes = sizes};
  check(vkCreateDescriptorPool(device_, &descriptor_pool, nullptr, &descriptor_pool_),
        "create a descriptor pool");
  const VkPushConstantRange push{VK_SHADER_STAGE_COMPUTE_BIT, 0, kPushConstantBytes};
  const VkPipelineLayoutCreateInfo layout{.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                          .setLayoutCount = 1,
                                          .pSetLayouts = &set_layout_,
                                          .pushConstantRangeCount = 1,
                                          .pPushConstantRanges = &push};
  check(vkCreatePipelineLayout(device_, &layout, nullptr, &pipeline_layout_), "create a pipeline layout");
}

Device::~Device() {
  idle_.clear();
  if (!device_ || !usable_here()) return;
  vkDestroyPipelineLayout(device_, pipeline_layout_, nullptr);
  vkDestroyDescriptorPool(device_, descriptor_pool_, nullptr);
  vkDestroyDescriptorSetLayout(device_, set_layout_, nullptr);
  vkDestroyFence(device_, fence_, nullptr);
  vkDestroyCommandPool(device_, command_pool_, nullptr);
  vkDestroyDevice(device_, nullptr);
}

Pipeline::~Pipeline() {
  if (device->usable_here()) vkDestroyPipeline(device->handle(), pipeline, nullptr);
}

std::shared_ptr<Pipeline> Device::pipeline(const std::vector<uint32_t>& spirv,
                                           const std::vector<uint32_t>& constants) {
  require_usable();
  std::vector<VkSpecializationMapEntry> entries;
  for (uint32_t i = 0; i < constants.size(); ++i) entries.push_back({i, 4 * i, 4});
  const VkSpecializationInfo specialization{uint32_t(entries.size()), entries.data(), 4 * constants.size(),
                                            constants.data()};
  auto built = std::make_shared<Pipeline>();
  built->device = shared_from_this();

  const VkShaderModuleCreateInfo code{.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                      .codeSize = 4 * spirv.size(),
                                      .pCode = spirv.data()};
  VkShaderModule shader;
  check(vkCreateShaderModule(device_, &code, nullptr, &shader), "load a shader");
  const VkComputePipelineCreateInfo info{
      .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
      .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                .module = shader,
                .pName = "main",
                .pSpecializationInfo = &specialization},
      .layout = pipeline_layout_};
  const VkResult result =
      vkCreateComputePipelines(device_, VK_NULL_HANDLE, 1, &info, nullptr, &built->pipeline);
  vkDestroyShaderModule(device_, shader, nullptr);
  check(result, "build a pipeline");
  return built;
}

void Device::require_usable() {
  physical_devices();  // refuses after a fork
  check(lost_ ? VK_ERROR_DEVICE_LOST : VK_SUCCESS, "reach the device");
}

void Device::submit(const std::function<void(VkCommandBuffer)>& record) {
  require_usable();
  const std::lock_guard lock(queue_mutex_);
  check(vkResetCommandPool(device_, command_pool_, 0), "reset commands");
  const VkCommandBufferBeginInfo begin{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                       .flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
  check(vkBeginCommandBuffer(commands_, &begin), "record commands");
  wait_for_earlier_work(commands_);
  record(commands_);
  barrier(commands_, VK_PIPELINE_STAGE_HOST_BIT, VK_ACCESS_HOST_READ_BIT | VK_ACCESS_HOST_WRITE_BIT);
  check(vkEndCommandBuffer(commands_), "record commands");

  const VkSubmitInfo info{
      .sType = VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &commands_};
  check(vkResetFences(device_, 1, &fence_), "reset a fence");
  check(vkQueueSubmit(queue_, 1, &info, fence_), "submit work");
  // After a failed wait the commands may still be pending, so the device cannot be used again.
  if (vkWaitForFences(device_, 1, &fence_, VK_TRUE, UINT64_MAX) != VK_SUCCESS)
    check(VK_ERROR_DEVICE_LOST, "finish work");
}

// A fresh set, because the last one may name memory that has since been freed.
VkDescriptorSet Device::describe(const Dispatch& dispatch) {
  check(vkResetDescriptorPool(device_, descriptor_pool_, 0), "reset descriptors");
  const VkDescriptorSetAllocateInfo info{.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO,
                                         .descriptorPool = descriptor_pool_,
                                         .descriptorSetCount = 1,
                                         .pSetLayouts = &set_layout_};
  VkDescriptorSet set;
  check(vkAllocateDescriptorSets(device_, &info, &set), "allocate descriptors");
  auto write = [&](uint32_t binding, const Memory& memory, const std::array<Window, 4>& windows) {
    const VkDescriptorImageInfo image{VK_NULL_HANDLE, memory.view, VK_IMAGE_LAYOUT_GENERAL};
    VkDescriptorBufferInfo buffers[4];
    for (int i = 0; i < 4; ++i) buffers[i] = {memory.buffer, windows[i].first, windows[i].second};
    const VkWriteDescriptorSet update{
        .sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
        .dstSet = set,
        .dstBinding = memory.image ? 2 : binding,
        .descriptorCount = memory.image ? 1u : 4u,
        .descriptorType = memory.image ? VK_DESCRIPTOR_TYPE_STORAGE_IMAGE : VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
        .pImageInfo = &image,
        .pBufferInfo = buffers};
    vkUpdateDescriptorSets(device_, 1, &update, 0, nullptr);
  };
  write(0, dispatch.floats, dispatch.float_windows);
  write(1, dispatch.words, dispatch.word_windows);
  return set;
}

void Device::run(const Dispatch& dispatch, int times) {
  auto fits = [&](const Memory& memory, const std::array<Window, 4>& windows) {
    return memory.device == device_ && (memory.image || std::ranges::all_of(windows, [&](const Window& w) {
                                          return w.second <= limits_.maxStorageBufferRange &&
                                                 w.first + w.second <= memory.kind.bytes;
                                        }));
  };
  if (dispatch.pipeline.device.get() != this || dispatch.push_constants.size() > kPushConstantBytes ||
      dispatch.groups > limits_.maxComputeWorkGroupCount[0] ||
      !fits(dispatch.floats, dispatch.float_windows) || !fits(dispatch.words, dispatch.word_windows)) {
    throw std::invalid_argument("A dispatch does not suit this device.");
  }
  submit([&](VkCommandBuffer commands) {
    const VkDescriptorSet set = describe(dispatch);
    vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, dispatch.pipeline.pipeline);
    vkCmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline_layout_, 0, 1, &set, 0,
                            nullptr);
    vkCmdPushConstants(commands, pipeline_layout_, VK_SHADER_STAGE_COMPUTE_BIT, 0,
                       dispatch.push_constants.size(), dispatch.push_constants.data());
    for (int i = 0; i < times; ++i) {
      if (i > 0) wait_for_earlier_work(commands);
      vkCmdDispatch(commands, dispatch.groups, 1, 1);
    }
  });
}

}  // namespace qpasses
