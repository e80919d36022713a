// Device memory: host addresses that stay untouched, charged to the ledger.

#include <driver_types.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "api.h"
#include "machine.h"
#include "stand_in.h"

namespace memprofile {
namespace {

constexpr int kHost = -1;  // as a device
constexpr int kLocationIsDevice = 1;
// Larger writes to a device are dropped, so that a model's weights take no host memory.
constexpr size_t kLargestWrite = 1 << 20;

// Physical memory. It lasts until it has been released and is mapped nowhere.
struct Allocation {
  int device;
  size_t size;
  int references = 1;
};

struct Mapping {
  size_t size;
  Allocation* allocation;
};

struct Pinned {
  size_t size;
  int device;  // that was current. A view of it is a tensor of that device
};

// Never destroyed: torch frees memory while the process exits.
auto& mappings = *new std::map<char*, Mapping>;
auto& pinned = *new std::map<char*, Pinned>;

int create(Allocation** allocation, size_t size, int device) {
  if (int status = device == kHost ? kSuccess : take_memory(device, size)) return status;
  *allocation = new Allocation{device, size};
  return kSuccess;
}

bool drops_write(const void* to, size_t size) {
  auto lock = locked();
  return size == 0 || (size > kLargestWrite && containing(mappings, to));
}

// A sleep copies the weights to pinned memory, which would fill the host with zeros.
bool is_backup(const void* to, const void* from, size_t size) {
  auto lock = locked();
  return size > 16 * kLargestWrite && containing(pinned, to) && containing(mappings, from);
}

}  // namespace

// The driver API, through which expandable segments and vLLM's sleep mode map memory.

API int cuMemGetAllocationGranularity(size_t* granularity, const void*, int) {
  *granularity = kDevicePage;
  return kSuccess;
}

API int cuMemAddressReserve(char** address, size_t size, size_t, char*, unsigned long long) {
  *address = map_aligned(size, PROT_NONE);
  return *address ? kSuccess : kOutOfMemory;
}

API int cuMemAddressFree(char* address, size_t size) {
  return munmap(address, size) ? kInvalidValue : kSuccess;
}

struct AllocationProperties {  // how CUmemAllocationProp begins
  int type, handle_types, location_type, device;
};

API int cuMemCreate(Allocation** allocation, size_t size, const AllocationProperties* properties,
                    unsigned long long) {
  int device = properties->location_type == kLocationIsDevice ? properties->device : kHost;
  return size % kDevicePage ? kInvalidValue : create(allocation, size, device);
}

API int cuMemRelease(Allocation* allocation) {
  auto lock = locked();
  if (!allocation) return kInvalidValue;
  if (--allocation->references == 0) {
    if (allocation->device != kHost) give_back_memory(allocation->device, allocation->size);
    delete allocation;
  }
  return kSuccess;
}

API int cuMemMap(char* address, size_t size, size_t, Allocation* allocation, unsigned long long) {
  auto lock = locked();
  if (containing(mappings, address)) return kInvalidValue;
  if (!map_untouched(address, size, PROT_READ | PROT_WRITE)) return kOutOfMemory;
  ++allocation->references;
  mappings[address] = {size, allocation};
  return kSuccess;
}

API int cuMemUnmap(char* address, size_t size) {
  auto lock = locked();
  auto at = mappings.lower_bound(address);
  while (at != mappings.end() && at->first < address + size) {
    map_untouched(at->first, at->second.size, PROT_NONE);
    cuMemRelease(at->second.allocation);
    at = mappings.erase(at);
  }
  return kSuccess;
}

SUCCEEDS(cuMemSetAccess)

// The runtime.

API int cudaMemGetInfo(size_t* free, size_t* total) {
  if (int status = make_context(current_device())) return report(status);
  *total = model().total_bytes;
  *free = std::max<int64_t>(model().total_bytes - used_bytes(gpu_of(current_device())), 0);
  return kSuccess;
}

API int cudaMalloc(char** address, size_t size) {
  *address = nullptr;
  if (size == 0) return report(make_context(current_device()));
  Allocation* allocation;
  if (int status = create(&allocation, size, current_device())) return report(status);
  size_t pages = (size + kDevicePage - 1) / kDevicePage * kDevicePage;
  int status = cuMemAddressReserve(address, pages, 0, nullptr, 0);
  if (!status) status = cuMemMap(*address, pages, 0, allocation, 0);
  cuMemRelease(allocation);  // the mapping keeps it
  return report(status);
}

API int cudaFree(char* address) {
  auto lock = locked();
  if (!address) return report(make_context(current_device()));
  auto at = mappings.find(address);
  if (at == mappings.end()) return report(kInvalidValue);
  size_t size = at->second.size;
  cuMemUnmap(address, size);
  return cuMemAddressFree(address, size);
}

API int cudaHostRegister(char* address, size_t size, unsigned) {
  auto lock = locked();
  pinned[address] = {size, current_device()};
  return kSuccess;
}

API int cudaHostUnregister(char* address) {
  auto lock = locked();
  return report(pinned.erase(address) ? kSuccess : kInvalidValue);
}

API int cudaHostAlloc(char** address, size_t size, unsigned flags) {
  if (int status = make_context(current_device())) return report(status);
  *address = size ? map_untouched(nullptr, size, PROT_READ | PROT_WRITE) : nullptr;
  if (*address) return cudaHostRegister(*address, size, flags);
  return report(size ? kOutOfMemory : kSuccess);
}

API int cudaFreeHost(char* address) {
  auto lock = locked();
  if (!address) return kSuccess;
  if (auto at = pinned.find(address); at != pinned.end()) munmap(address, at->second.size);
  return cudaHostUnregister(address);
}

API int cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned) {
  *on_device = on_host;
  return kSuccess;
}

API int cudaPointerGetAttributes(cudaPointerAttributes* attributes, void* pointer) {
  auto lock = locked();
  *attributes = {};
  if (const Mapping* mapping = containing(mappings, pointer)) {
    bool is_on_host = mapping->allocation->device == kHost;
    attributes->type = is_on_host ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = std::max(mapping->allocation->device, 0);
    attributes->devicePointer = pointer;
  } else if (const Pinned* block = containing(pinned, pointer)) {
    attributes->device = block->device;
    attributes->type = cudaMemoryTypeHost;
    attributes->hostPointer = attributes->devicePointer = pointer;
  }
  return kSuccess;
}

API int cudaMemcpy(void* to, const void* from, size_t size) {
  if (drops_write(to, size) || is_backup(to, from, size)) return kSuccess;
  // Reading an unwritten page costs the host nothing, and a dry run's weights are zeros.
  if (memcmp(to, from, size)) memmove(to, from, size);
  return kSuccess;
}

API int cudaMemcpyAsync(void* to, const void* from, size_t size) {
  return cudaMemcpy(to, from, size);
}

API int cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size) {
  return cudaMemcpy(to, from, size);
}

API int cudaMemset(void* to, int value, size_t size) {
  if (!drops_write(to, size)) memset(to, value, size);
  return kSuccess;
}

API int cudaMemsetAsync(void* to, int value, size_t size) { return cudaMemset(to, value, size); }

}  // namespace memprofile
