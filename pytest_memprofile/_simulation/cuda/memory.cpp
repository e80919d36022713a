// Device memory: host addresses that stay untouched, charged to the ledger.

#include <driver_types.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "api.h"
#include "machine.h"

namespace memprofile {
namespace {

constexpr size_t kPage = 2 << 20;  // of a device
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

// Never destroyed: torch frees memory while the process exits.
auto& mappings = *new std::map<char*, Mapping>;
auto& pinned = *new std::map<char*, size_t>;

size_t size_of(size_t size) { return size; }
size_t size_of(const Mapping& mapping) { return mapping.size; }

template <typename Range>
const Range* containing(const std::map<char*, Range>& ranges, const void* pointer) {
  char* address = static_cast<char*>(const_cast<void*>(pointer));
  auto at = ranges.upper_bound(address);
  if (at == ranges.begin()) return nullptr;
  --at;
  return address < at->first + size_of(at->second) ? &at->second : nullptr;
}

char* map_anonymous(char* at, size_t size, int protection) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
  void* mapped = mmap(at, size, protection, flags, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  madvise(mapped, size, MADV_NOHUGEPAGE);  // or a small write would make 2 MiB resident
  return static_cast<char*>(mapped);
}

int create(Allocation** allocation, size_t size, int device) {
  if (int status = take_memory(device, size)) return status;
  *allocation = new Allocation{device, size};
  return kSuccess;
}

bool drops_write(const void* to, size_t size) {
  auto lock = locked();
  return size == 0 || (size > kLargestWrite && containing(mappings, to));
}

}  // namespace

// The driver API, through which expandable segments and vLLM's sleep mode map memory.

API int cuMemGetAllocationGranularity(size_t* granularity, const void*, int) {
  *granularity = kPage;
  return kSuccess;
}

API int cuMemAddressReserve(char** address, size_t size, size_t, char*, unsigned long long) {
  char* start = map_anonymous(nullptr, size + kPage, PROT_NONE);
  if (!start) return kOutOfMemory;
  size_t skipped = -reinterpret_cast<uintptr_t>(start) % kPage;
  *address = start + skipped;
  if (skipped) munmap(start, skipped);
  munmap(*address + size, kPage - skipped);
  return kSuccess;
}

API int cuMemAddressFree(char* address, size_t size) {
  return munmap(address, size) ? kInvalidValue : kSuccess;
}

struct AllocationProperties {  // how CUmemAllocationProp begins
  int type, handle_types, location_type, device;
};

API int cuMemCreate(Allocation** allocation, size_t size, const AllocationProperties* properties,
                    unsigned long long) {
  return size % kPage ? kInvalidValue : create(allocation, size, properties->device);
}

API int cuMemRelease(Allocation* allocation) {
  auto lock = locked();
  if (!allocation) return kInvalidValue;
  if (--allocation->references == 0) {
    give_back_memory(allocation->device, allocation->size);
    delete allocation;
  }
  return kSuccess;
}

API int cuMemMap(char* address, size_t size, size_t, Allocation* allocation, unsigned long long) {
  auto lock = locked();
  if (containing(mappings, address)) return kInvalidValue;
  if (!map_anonymous(address, size, PROT_READ | PROT_WRITE)) return kOutOfMemory;
  ++allocation->references;
  mappings[address] = {size, allocation};
  return kSuccess;
}

API int cuMemUnmap(char* address, size_t size) {
  auto lock = locked();
  auto at = mappings.lower_bound(address);
  while (at != mappings.end() && at->first < address + size) {
    map_anonymous(at->first, at->second.size, PROT_NONE);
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
  size_t pages = (size + kPage - 1) / kPage * kPage;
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
  pinned[address] = size;
  return kSuccess;
}

API int cudaHostUnregister(char* address) {
  auto lock = locked();
  return report(pinned.erase(address) ? kSuccess : kInvalidValue);
}

API int cudaHostAlloc(char** address, size_t size, unsigned flags) {
  if (int status = make_context(current_device())) return report(status);
  *address = size ? map_anonymous(nullptr, size, PROT_READ | PROT_WRITE) : nullptr;
  if (*address) return cudaHostRegister(*address, size, flags);
  return report(size ? kOutOfMemory : kSuccess);
}

API int cudaFreeHost(char* address) {
  auto lock = locked();
  if (!address) return kSuccess;
  if (auto at = pinned.find(address); at != pinned.end()) munmap(address, at->second);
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
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = mapping->allocation->device;
    attributes->devicePointer = pointer;
  } else if (containing(pinned, pointer)) {
    attributes->type = cudaMemoryTypeHost;
    attributes->hostPointer = attributes->devicePointer = pointer;
  }
  return kSuccess;
}

API int cudaMemcpy(void* to, const void* from, size_t size) {
  if (!drops_write(to, size)) memmove(to, from, size);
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
