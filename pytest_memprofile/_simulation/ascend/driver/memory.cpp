// Device memory: plain allocations, the mapping calls behind expandable segments and sleep, copies.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>

#include "driver.h"
#include "stand_in.h"

namespace ascend {
namespace {

using memprofile::containing;

constexpr size_t kLargestDryCopy = 16 * kMiB;
constexpr int kOnHost = 0, kOnDevice = 1, kUnregistered = 2;

struct Region {
  size_t size;
  int device;  // -1 on the host
  std::shared_ptr<void> physical;  // gives the memory back, once it is neither held nor mapped
};
using Regions = std::map<char*, Region>;

struct PhysicalProperties {
  int handle_type, allocation_type, attribute;
  uint32_t device;
  int location;
};

// Never destroyed: torch frees memory while the process exits.
std::mutex mutex;
auto& allocated = *new Regions;
auto& reserved = *new Regions;
auto& mapped = *new Regions;
auto& pinned = *new Regions;
auto& imported = *new std::multimap<std::string, void*>;  // by key

const size_t page = sysconf(_SC_PAGESIZE);

int add(Regions& regions, void* address, Region region) {
  std::lock_guard guard(mutex);
  regions[static_cast<char*>(address)] = region;
  return kOk;
}

bool remove(Regions& regions, void* address, Region& region) {
  std::lock_guard guard(mutex);
  auto node = regions.extract(static_cast<char*>(address));
  if (node) region = node.mapped();
  return bool(node);
}

int create(Regions& regions, void** address, Region region) {
  *address = memprofile::map_aligned(region.size, PROT_READ | PROT_WRITE);
  if (*address) return add(regions, *address, region);
  return fail(kOutOfMemory, "the host refused address space; check `ulimit -v` and overcommit");
}

bool destroy(Regions& regions, void* address, Region& region) {
  return remove(regions, address, region) && munmap(address, region.size) == 0;
}

// Reading a page that nobody has written costs the host nothing.
bool is_zero(const char* address, size_t bytes) {
  if (!bytes || address[0]) return !bytes;
  if (bytes >= 64 * page) {  // one call in place of a fault for each page, from Linux 5.14
    constexpr int kPopulateRead = 22;
    size_t lead = reinterpret_cast<uintptr_t>(address) % page;
    madvise(const_cast<char*>(address - lead), bytes + lead, kPopulateRead);
  }
  return !memcmp(address, address + 1, bytes - 1);
}

void zero_by_writing(char* address, size_t bytes) {
  if (!is_zero(address, bytes)) memset(address, 0, bytes);
}

int copy(void* to, const void* from, size_t bytes) {
  if (is_dry_run() && (bytes > kLargestDryCopy || is_zero(static_cast<const char*>(from), bytes))) {
    zero(to, bytes);
  } else {
    memmove(to, from, bytes);
  }
  return kOk;
}

int set(void* to, int value, size_t bytes) {
  if (value == 0 || (is_dry_run() && bytes > kLargestDryCopy)) return zero(to, bytes), kOk;
  return memset(to, value, bytes), kOk;
}

int refuse_sharing() { return refuse("memory that processes share, outside a dry run"); }

bool is_left_to_values() {
  ThreadState& state = thread_state();
  state.kernels_launched += state.copies_are_kernels;
  return state.copies_are_kernels;
}

}  // namespace

bool is_dry_run() {
  static bool dry_run = setting("DRY_RUN");
  return dry_run;
}

// Whole pages of our own go back to the kernel. Others' pages may be shared, or belong to a file.
void zero(void* address, size_t bytes) {
  char* start = static_cast<char*>(address);
  bool ours = false;
  if (bytes >= 16 * page) {
    std::lock_guard guard(mutex);
    ours = containing(allocated, address) || containing(reserved, address) ||
           containing(pinned, address);
  }
  if (!ours) return zero_by_writing(start, bytes);
  size_t lead = -reinterpret_cast<uintptr_t>(start) % page, whole = (bytes - lead) / page * page;
  zero_by_writing(start, lead);
  madvise(start + lead, whole, MADV_DONTNEED);
  zero_by_writing(start + lead + whole, bytes - lead - whole);
}

extern "C" {

void memprofile_zero(void* address, size_t bytes) { zero(address, bytes); }

int aclrtMalloc(void** address, size_t bytes, int) {
  int device = current_device();
  if (device < 0) return kNoContext;
  if (!take_memory(device, bytes)) return kOutOfMemory;
  int status = create(allocated, address, {bytes, device});
  if (status != kOk) give_back_memory(device, bytes);
  return status;
}
int aclrtMallocAlign32(void** address, size_t bytes, int policy) {
  return aclrtMalloc(address, bytes, policy);
}
int aclrtFree(void* address) {
  Region region;
  if (!destroy(allocated, address, region)) return address ? kInvalidArgument : kOk;
  give_back_memory(region.device, region.size);
  return kOk;
}

int aclrtMallocHost(void** address, size_t bytes) {
  return create(pinned, address, {std::max<size_t>(bytes, 1), -1});
}
int aclrtMallocHostWithCfg(void** address, size_t bytes, void*) {
  return aclrtMallocHost(address, bytes);
}
int aclrtFreeHost(void* address) {
  Region region;
  return destroy(pinned, address, region) || !address ? kOk : kInvalidArgument;
}
int aclrtHostGetDevicePointer(void* host, void** device, uint32_t) { return *device = host, kOk; }
int aclrtHostRegister(void* host, uint64_t, int, void** device) { return *device = host, kOk; }

int aclrtPointerGetAttributes(const void* address, uint32_t* location) {
  std::lock_guard guard(mutex);
  const Region* region = containing(allocated, address);
  region = region ? region : containing(mapped, address);
  region = region ? region : containing(pinned, address);
  location[0] = region ? std::max(region->device, 0) : 0;
  location[1] = !region ? kUnregistered : region->device < 0 ? kOnHost : kOnDevice;
  return kOk;
}

int aclrtMemGetAllocationGranularity(void*, int, size_t* bytes) {
  return *bytes = memprofile::kDevicePage, kOk;
}

int aclrtReserveMemAddress(void** address, size_t bytes, size_t, void*, uint64_t) {
  return create(reserved, address, {bytes, -1});  // it needs no context
}
int aclrtReleaseMemAddress(void* address) {
  Region region;
  return destroy(reserved, address, region) ? kOk : kInvalidArgument;
}

int aclrtMallocPhysical(Region** handle, size_t bytes, const PhysicalProperties* wanted, uint64_t) {
  int device = wanted->location == kOnDevice ? int(wanted->device) : -1;
  if (device >= 0 && !take_memory(device, bytes)) return kOutOfMemory;
  auto give_back = [=](void*) { if (device >= 0) give_back_memory(device, bytes); };
  *handle = new Region{bytes, device, {nullptr, give_back}};
  return kOk;
}
int aclrtFreePhysical(Region* handle) { return delete handle, kOk; }

// The contents stay with the address and not with the handle, so they do not survive an unmapping.
int aclrtMapMem(void* address, size_t bytes, size_t, Region* handle, uint64_t) {
  return add(mapped, address, {bytes, handle->device, handle->physical});
}
int aclrtUnmapMem(void* address) {
  Region region;
  if (!remove(mapped, address, region)) return kInvalidArgument;
  madvise(address, region.size, MADV_DONTNEED);
  return kOk;
}

// Another process's memory stays charged to it. A dry run gives blank pages in its place.
int aclrtIpcMemGetExportKey(void* address, size_t bytes, char* key, size_t room, uint64_t) {
  if (!is_dry_run()) return refuse_sharing();
  return snprintf(key, room, "%zu %d %p", bytes, getpid(), address), kOk;
}
int aclrtIpcMemImportByKey(void** address, const char* key, uint64_t) {
  int status = create(allocated, address, {strtoull(key, nullptr, 10), current_device()});
  std::lock_guard guard(mutex);
  if (status == kOk) imported.emplace(key, *address);
  return status;
}
int aclrtIpcMemClose(const char* key) {
  std::unique_lock guard(mutex);
  auto node = imported.extract(key);  // the exporter closes its key too
  guard.unlock();
  Region region;
  return node && destroy(allocated, node.mapped(), region), kOk;
}
int aclrtMemExportToShareableHandle(Region* handle, int, uint64_t, uint64_t* shareable) {
  return is_dry_run() ? (*shareable = handle->size, kOk) : refuse_sharing();
}
int aclrtMemImportFromShareableHandle(uint64_t shareable, int32_t device, Region** handle) {
  return *handle = new Region{shareable, device}, kOk;
}

int aclrtMemcpy(void* to, size_t, const void* from, size_t bytes, int) {
  return copy(to, from, bytes);
}
int aclrtMemcpyAsync(void* to, size_t, const void* from, size_t bytes, int, void*) {
  return is_left_to_values() ? kOk : enqueue([=] { return copy(to, from, bytes); });
}
int aclrtMemcpyAsyncWithCondition(void* to, size_t room, const void* from, size_t bytes, int kind,
                                  void* stream) {
  return aclrtMemcpyAsync(to, room, from, bytes, kind, stream);
}
int aclrtMemcpyBatch(void** to, size_t*, void** from, size_t* bytes, size_t count) {
  for (size_t i = 0; i < count; ++i) copy(to[i], from[i], bytes[i]);
  return kOk;
}
int aclrtMemcpyBatchAsync(void** to, size_t*, void** from, size_t* bytes, size_t count) {
  for (size_t i = 0; i < count; ++i) aclrtMemcpyAsync(to[i], 0, from[i], bytes[i], 0, nullptr);
  return kOk;
}
int aclrtMemset(void* to, size_t, int value, size_t bytes) { return set(to, value, bytes); }
int aclrtMemsetAsync(void* to, size_t, int value, size_t bytes, void*) {
  return is_left_to_values() ? kOk : enqueue([=] { return set(to, value, bytes); });
}

}  // extern "C"
}  // namespace ascend
