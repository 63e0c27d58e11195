// Buffers and images: allocating, reusing and borrowing them, and moving bytes in and out.
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "device.h"

namespace qpasses {
namespace {

constexpr size_t kIdleCount = 32;
constexpr VkDeviceSize kIdleBytes = 1 << 30;
constexpr VkDeviceSize kWorthBorrowing = 64 << 10;  // less is copied faster

constexpr VkMemoryPropertyFlags kLocal = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
constexpr VkMemoryPropertyFlags kMappable =
    VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
constexpr VkMemoryPropertyFlags kCached = kMappable | VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
constexpr auto kHostPointer = VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT;
constexpr VkImageSubresourceRange kWholeImage{VK_IMAGE_ASPECT_COLOR_BIT, 0, 1, 0, 1};

// Rounds up by at most an eighth, so that tensors of nearly the same size reuse each other's memory.
VkDeviceSize size_class(VkDeviceSize bytes) {
  const VkDeviceSize step = std::max<VkDeviceSize>(256, std::bit_floor(bytes) / 8);
  return std::max(step, (bytes + step - 1) / step * step);
}

VkExtent3D extent_of(const MemoryKind& kind) { return {kind.extent[0], kind.extent[1], kind.extent[2]}; }

}  // namespace

Memory::~Memory() {
  if (!Device::usable_here()) return;
  vkDestroyImageView(device, view, nullptr);
  vkDestroyImage(device, image, nullptr);
  vkDestroyBuffer(device, buffer, nullptr);
  vkFreeMemory(device, memory, nullptr);
}

void Device::allocate(Memory& memory, VkMemoryRequirements needs, const void* next) {
  const MemoryKind::Use use = memory.kind.use;
  const bool for_host = use == MemoryKind::kStaging || use == MemoryKind::kBorrowed;
  const bool shared = use == MemoryKind::kBuffer && shares_memory_;
  const std::array<VkMemoryPropertyFlags, 2> preferences = {for_host ? kCached
                                                            : shared ? kLocal | kCached
                                                                     : kLocal,
                                                            for_host ? kMappable : kLocal};
  for (const VkMemoryPropertyFlags wanted : preferences) {
    for (uint32_t type = 0; type < memory_types_.memoryTypeCount; ++type) {
      if (!(needs.memoryTypeBits >> type & 1) ||
          (memory_types_.memoryTypes[type].propertyFlags & wanted) != wanted)
        continue;
      const VkMemoryAllocateInfo info{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, next, needs.size, type};
      VkDeviceMemory allocated;
      check(vkAllocateMemory(device_, &info, nullptr, &allocated), "allocate memory");
      memory.memory = allocated;
      if ((wanted & kMappable) && use != MemoryKind::kBorrowed) {
        check(vkMapMemory(device_, allocated, 0, VK_WHOLE_SIZE, 0, &memory.mapped), "map memory");
      }
      return;
    }
  }
  throw VulkanError("The Vulkan device has no suitable kind of memory. Choose another device.");
}

std::unique_ptr<Memory> Device::create_buffer(const MemoryKind& kind, void* host) {
  auto memory = std::make_unique<Memory>(device_, kind);
  const VkExternalMemoryBufferCreateInfo external{
      .sType = VK_STRUCTURE_TYPE_EXTERNAL_MEMORY_BUFFER_CREATE_INFO, .handleTypes = kHostPointer};
  const VkBufferCreateInfo info{.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                                .pNext = host ? &external : nullptr,
                                .size = kind.bytes,
                                .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT |
                                         VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
  check(vkCreateBuffer(device_, &info, nullptr, &memory->buffer), "create a buffer");
  VkMemoryRequirements needs;
  vkGetBufferMemoryRequirements(device_, memory->buffer, &needs);
  if (host) {
    // Devices differ in their extensions, so this function is not among those loaded for all.
    const auto describe = reinterpret_cast<PFN_vkGetMemoryHostPointerPropertiesEXT>(
        vkGetDeviceProcAddr(device_, "vkGetMemoryHostPointerPropertiesEXT"));
    VkMemoryHostPointerPropertiesEXT pointer{.sType = VK_STRUCTURE_TYPE_MEMORY_HOST_POINTER_PROPERTIES_EXT};
    check(describe(device_, kHostPointer, host, &pointer), "borrow host memory");
    needs.memoryTypeBits &= needs.size <= kind.bytes ? pointer.memoryTypeBits : 0;
    needs.size = kind.bytes;
  }
  const VkImportMemoryHostPointerInfoEXT imported{VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT,
                                                  nullptr, kHostPointer, host};
  allocate(*memory, needs, host ? &imported : nullptr);
  check(vkBindBufferMemory(device_, memory->buffer, memory->memory, 0), "bind a buffer");
  return memory;
}

std::unique_ptr<Memory> Device::create_image(const MemoryKind& kind) {
  auto memory = std::make_unique<Memory>(device_, kind);
  const VkImageCreateInfo info{.sType = VK_STRUCTURE_TYPE_IMAGE_CREATE_INFO,
                               .imageType = VK_IMAGE_TYPE_3D,
                               .format = kind.format,
                               .extent = extent_of(kind),
                               .mipLevels = 1,
                               .arrayLayers = 1,
                               .samples = VK_SAMPLE_COUNT_1_BIT,
                               .usage = VK_IMAGE_USAGE_STORAGE_BIT | VK_IMAGE_USAGE_TRANSFER_SRC_BIT |
                                        VK_IMAGE_USAGE_TRANSFER_DST_BIT};
  check(vkCreateImage(device_, &info, nullptr, &memory->image), "create a texture");
  VkMemoryRequirements needs;
  vkGetImageMemoryRequirements(device_, memory->image, &needs);
  require_size(needs.size);
  allocate(*memory, needs, nullptr);
  check(vkBindImageMemory(device_, memory->image, memory->memory, 0), "bind a texture");
  const VkImageViewCreateInfo view{.sType = VK_STRUCTURE_TYPE_IMAGE_VIEW_CREATE_INFO,
                                   .image = memory->image,
                                   .viewType = VK_IMAGE_VIEW_TYPE_3D,
                                   .format = kind.format,
                                   .subresourceRange = kWholeImage};
  check(vkCreateImageView(device_, &view, nullptr, &memory->view), "view a texture");
  // An image stays in the general layout for life, which serves shaders and copies alike.
  submit([&](VkCommandBuffer commands) {
    const VkImageMemoryBarrier barrier{
        .sType = VK_STRUCTURE_TYPE_IMAGE_MEMORY_BARRIER,
        .dstAccessMask = VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT,
        .newLayout = VK_IMAGE_LAYOUT_GENERAL,
        .srcQueueFamilyIndex = VK_QUEUE_FAMILY_IGNORED,
        .dstQueueFamilyIndex = VK_QUEUE_FAMILY_IGNORED,
        .image = memory->image,
        .subresourceRange = kWholeImage};
    vkCmdPipelineBarrier(commands, VK_PIPELINE_STAGE_TOP_OF_PIPE_BIT, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT, 0,
                         0, nullptr, 0, nullptr, 1, &barrier);
  });
  return memory;
}

void Device::require_size(VkDeviceSize bytes) const {
  if (bytes <= largest_allocation_) return;
  throw VulkanError("This needs " + std::to_string(bytes) +
                    " bytes at once, and the Vulkan device allocates at most " +
                    std::to_string(largest_allocation_) + ". Split the tensor.");
}

std::shared_ptr<Memory> Device::acquire(const MemoryKind& kind) {
  require_usable();
  require_size(kind.bytes);
  std::unique_ptr<Memory> memory;
  {
    const std::lock_guard lock(idle_mutex_);
    if (auto found = std::ranges::find(idle_, kind, &Memory::kind); found != idle_.end()) {
      memory = std::move(*found);
      idle_.erase(found);
    }
  }
  for (bool last_try = false; !memory; last_try = true) {
    try {
      memory = kind.use == MemoryKind::kImage ? create_image(kind) : create_buffer(kind);
    } catch (const VulkanError&) {
      if (last_try || lost_) throw;
      const std::lock_guard lock(idle_mutex_);
      idle_.clear();
    }
  }
  return {memory.release(), [self = shared_from_this()](Memory* released) { self->release(released); }};
}

void Device::release(Memory* memory) {
  std::unique_ptr<Memory> owned(memory);
  if (!usable_here() || lost_ || owned->kind.use == MemoryKind::kBorrowed || owned->kind.bytes > kIdleBytes)
    return;
  const std::lock_guard lock(idle_mutex_);
  idle_.push_front(std::move(owned));
  VkDeviceSize bytes = 0;
  size_t kept = 0;
  while (kept < std::min(idle_.size(), kIdleCount) && (bytes += idle_[kept]->kind.bytes) <= kIdleBytes)
    ++kept;
  idle_.resize(kept);
}

std::shared_ptr<Memory> Device::buffer(VkDeviceSize bytes, MemoryKind::Use use) {
  require_size(bytes);
  return acquire({use, std::min(size_class(bytes), largest_allocation_)});
}

std::shared_ptr<Memory> Device::image(const std::array<uint32_t, 3>& extent, bool half) {
  if (std::ranges::min(extent) == 0 || std::ranges::max(extent) > limits_.maxImageDimension3D) {
    throw std::invalid_argument("An image does not suit this device.");
  }
  const VkDeviceSize bytes = VkDeviceSize{half ? 8u : 16u} * extent[0] * extent[1] * extent[2];
  return acquire({MemoryKind::kImage, bytes, extent,
                  half ? VK_FORMAT_R16G16B16A16_SFLOAT : VK_FORMAT_R32G32B32A32_SFLOAT});
}

std::shared_ptr<Memory> Device::borrow(void* data, VkDeviceSize bytes) {
  require_usable();
  // Whole pages are borrowed, and only those that the data touches are known to exist.
  if (!borrow_alignment_ || borrow_alignment_ > VkDeviceSize(getpagesize()) || bytes < kWorthBorrowing)
    return nullptr;
  const VkDeviceSize lead = reinterpret_cast<uintptr_t>(data) % borrow_alignment_;
  const VkDeviceSize total = (lead + bytes + borrow_alignment_ - 1) / borrow_alignment_ * borrow_alignment_;
  if (lead % 16 || total > largest_allocation_) return nullptr;
  try {
    std::unique_ptr<Memory> memory =
        create_buffer({MemoryKind::kBorrowed, total}, static_cast<char*>(data) - lead);
    memory->offset = lead;
    return {memory.release(), [self = shared_from_this()](Memory* released) { self->release(released); }};
  } catch (const VulkanError&) {
    return nullptr;  // a driver may refuse some pages, such as a file's
  }
}

void Device::copy(const Memory& from, const Memory& to, VkDeviceSize bytes) {
  submit([&](VkCommandBuffer commands) {
    const VkBufferCopy range{.size = bytes};
    const VkBufferImageCopy region{.imageSubresource = {VK_IMAGE_ASPECT_COLOR_BIT, 0, 0, 1},
                                   .imageExtent = extent_of(from.image ? from.kind : to.kind)};
    if (from.image) {
      vkCmdCopyImageToBuffer(commands, from.image, VK_IMAGE_LAYOUT_GENERAL, to.buffer, 1, &region);
    } else if (to.image) {
      vkCmdCopyBufferToImage(commands, from.buffer, to.image, VK_IMAGE_LAYOUT_GENERAL, 1, &region);
    } else {
      vkCmdCopyBuffer(commands, from.buffer, to.buffer, 1, &range);
    }
  });
}

void Device::transfer(const Memory& memory, void* data, VkDeviceSize bytes, bool to_device) {
  require_usable();
  if (memory.device != device_ || memory.kind.use == MemoryKind::kBorrowed ||
      (memory.image ? bytes != memory.kind.bytes : bytes > memory.kind.bytes)) {
    throw std::invalid_argument("A transfer does not suit its memory.");
  }
  if (bytes == 0) return;
  const std::shared_ptr<Memory> staging = memory.mapped ? nullptr : buffer(bytes, MemoryKind::kStaging);
  void* mapped = staging ? staging->mapped : memory.mapped;
  if (to_device) std::memcpy(mapped, data, bytes);
  if (staging) to_device ? copy(*staging, memory, bytes) : copy(memory, *staging, bytes);
  if (!to_device) std::memcpy(data, mapped, bytes);
}

}  // namespace qpasses
