// Stands in for the Vulkan loader at REAL_LOADER, and fails the call that the variable FAIL names while it is
// set.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

enum { kOutOfDeviceMemory = -2, kDeviceLost = -4 };

static void* real(const char* name) { return dlsym(dlopen(REAL_LOADER, RTLD_NOW), name); }

static int failing(const char* name) { return getenv("FAIL") && !strcmp(getenv("FAIL"), name); }

#define FAILS(name, error)                                 \
  int name(void* a, void* b, void* c, void* d) {           \
    int (*call)(void*, void*, void*, void*) = real(#name); \
    return failing(#name) ? error : call(a, b, c, d);      \
  }
FAILS(vkAllocateMemory, kOutOfDeviceMemory)
FAILS(vkQueueSubmit, kDeviceLost)
FAILS(vkCreateInstance, kOutOfDeviceMemory)
FAILS(vkEnumerateInstanceVersion, kOutOfDeviceMemory)
FAILS(vkEnumerateInstanceExtensionProperties, kOutOfDeviceMemory)

#define LOOKS_UP(name)                                                            \
  void* name(void* owner, const char* wanted) {                                   \
    void* (*call)(void*, const char*) = real(#name);                              \
    if (!strcmp(wanted, "vkAllocateMemory")) return vkAllocateMemory;             \
    return strcmp(wanted, "vkQueueSubmit") ? call(owner, wanted) : vkQueueSubmit; \
  }
LOOKS_UP(vkGetInstanceProcAddr)
LOOKS_UP(vkGetDeviceProcAddr)
