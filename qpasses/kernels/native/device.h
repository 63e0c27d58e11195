// A small synchronous Vulkan compute host. It knows nothing of layouts, Python or torch.
#pragma once

#include <glad/vulkan.h>

#include <array>
#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

namespace qpasses {

struct VulkanError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Empty if there is no driver.
const std::vector<VkPhysicalDevice>& physical_devices();

// What tells one allocation from another when it is offered for reuse.
struct MemoryKind {
  enum Use { kBuffer, kStaging, kImage, kBorrowed } use;
  VkDeviceSize bytes;
  std::array<uint32_t, 3> extent = {};
  VkFormat format = VK_FORMAT_UNDEFINED;

  bool operator==(const MemoryKind&) const = default;
};

// A buffer or a 3D image, and the memory behind it.
struct Memory {
  VkDevice device;
  MemoryKind kind;
  VkDeviceMemory memory = VK_NULL_HANDLE;
  VkBuffer buffer = VK_NULL_HANDLE;
  VkImage image = VK_NULL_HANDLE;
  VkImageView view = VK_NULL_HANDLE;
  VkDeviceSize offset = 0;  // where borrowed content starts in its buffer
  void* mapped = nullptr;

  Memory(VkDevice device, const MemoryKind& kind) : device(device), kind(kind) {}
  Memory(const Memory&) = delete;
  ~Memory();
};

class Device;

struct Pipeline {
  std::shared_ptr<Device> device;
  VkPipeline pipeline = VK_NULL_HANDLE;

  ~Pipeline();
};

// The part of a buffer that one descriptor shows to a shader.
using Window = std::pair<VkDeviceSize, VkDeviceSize>;  // offset and size

// A shader finds four windows on `floats` at binding 0, or its image at binding 2, and four on `words` at
// binding 1.
struct Dispatch {
  const Pipeline& pipeline;
  const Memory &floats, &words;
  std::array<Window, 4> float_windows, word_windows;
  std::string push_constants;
  uint32_t groups;
};

// Every method may be called from any thread, and has finished on the device when it returns.
class Device : public std::enable_shared_from_this<Device> {
 public:
  // Without `share_memory`, the host and the device exchange copies even if they could do without.
  static std::shared_ptr<Device> open(VkPhysicalDevice physical, bool share_memory);
  ~Device();

  std::shared_ptr<Memory> buffer(VkDeviceSize bytes, MemoryKind::Use use = MemoryKind::kBuffer);
  std::shared_ptr<Memory> image(const std::array<uint32_t, 3>& extent, bool half);
  // Host memory as a buffer, or null if that would not save a copy. It must outlive the result.
  std::shared_ptr<Memory> borrow(void* data, VkDeviceSize bytes);
  // An image's bytes are its texels, row by row.
  void transfer(const Memory& memory, void* data, VkDeviceSize bytes, bool to_device);

  // Specialization constant i is constants[i].
  std::shared_ptr<Pipeline> pipeline(const std::vector<uint32_t>& spirv,
                                     const std::vector<uint32_t>& constants);
  void run(const Dispatch& dispatch, int times);

  VkDevice handle() const { return device_; }
  const VkPhysicalDeviceLimits& limits() const { return limits_; }
  bool lost() const { return lost_; }
  static bool usable_here();  // a driver does not survive a fork

 private:
  Device() = default;
  void create_device(VkPhysicalDevice physical, bool share_memory);
  void create_layouts();
  void check(VkResult result, const char* action);
  void require_usable();
  VkDescriptorSet describe(const Dispatch& dispatch);
  void submit(const std::function<void(VkCommandBuffer)>& record);

  void require_size(VkDeviceSize bytes) const;
  std::shared_ptr<Memory> acquire(const MemoryKind& kind);
  void release(Memory* memory);
  std::unique_ptr<Memory> create_buffer(const MemoryKind& kind, void* host = nullptr);
  std::unique_ptr<Memory> create_image(const MemoryKind& kind);
  void allocate(Memory& memory, VkMemoryRequirements needs, const void* next);
  void copy(const Memory& from, const Memory& to, VkDeviceSize bytes);

  VkDevice device_ = VK_NULL_HANDLE;
  VkPhysicalDeviceLimits limits_;
  VkPhysicalDeviceMemoryProperties memory_types_;
  VkDeviceSize largest_allocation_ = 0;
  VkDeviceSize borrow_alignment_ = 0;  // 0 if host memory is not borrowed
  bool shares_memory_ = false;
  std::atomic<bool> lost_ = false;
  VkDescriptorSetLayout set_layout_ = VK_NULL_HANDLE;
  VkPipelineLayout pipeline_layout_ = VK_NULL_HANDLE;

  std::mutex queue_mutex_;  // guards this group
  VkQueue queue_ = VK_NULL_HANDLE;
  VkCommandPool command_pool_ = VK_NULL_HANDLE;
  VkCommandBuffer commands_ = VK_NULL_HANDLE;
  VkDescriptorPool descriptor_pool_ = VK_NULL_HANDLE;
  VkFence fence_ = VK_NULL_HANDLE;

  std::mutex idle_mutex_;
  std::deque<std::unique_ptr<Memory>> idle_;  // the most recently released first
};

}  // namespace qpasses
