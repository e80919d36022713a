// What the stand-in drivers for Ascend and CUDA both do.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <map>
#include <string>

namespace memprofile {

constexpr size_t kDevicePage = 2 << 20;

// Host addresses that cost nothing until they are written. Null if the host refuses.
inline char* map_untouched(char* at, size_t size, int protection) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
  void* mapped = mmap(at, size, protection, flags, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  madvise(mapped, size, MADV_NOHUGEPAGE);  // or one written byte would cost the host 2 MiB
  return static_cast<char*>(mapped);
}

// Aligned as on a device, so that an engine's own alignment arithmetic comes out the same each run.
inline char* map_aligned(size_t size, int protection) {
  char* start = map_untouched(nullptr, size + kDevicePage, protection);
  if (!start) return nullptr;
  static const size_t page = sysconf(_SC_PAGESIZE);
  size_t lead = -reinterpret_cast<uintptr_t>(start) % kDevicePage;
  if (lead) munmap(start, lead);
  munmap(start + lead + (size + page - 1) / page * page, kDevicePage - lead);
  return start + lead;
}

// The range that has this address in it, or null. Each has a `size`, and is keyed by its start.
template <typename Range>
const Range* containing(const std::map<char*, Range>& ranges, const void* pointer) {
  char* address = static_cast<char*>(const_cast<void*>(pointer));
  auto at = ranges.upper_bound(address);
  if (at == ranges.begin()) return nullptr;
  --at;
  return address < at->first + at->second.size ? &at->second : nullptr;
}

// A caller may swallow the status, so the gate is told too. refusals.py reads the file.
inline void tell_of_refusal(const std::string& ledger, const std::string& message) {
  if (FILE* refusals = fopen((ledger + ".refusals").c_str(), "ae")) {
    fprintf(refusals, "%s\n", message.c_str());
    fclose(refusals);
  }
}

}  // namespace memprofile
