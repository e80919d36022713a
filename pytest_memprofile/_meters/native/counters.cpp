// Reads a vendor's caching allocator's counters, without the dictionary that torch builds of them.
// Links against libc10 alone; accelerator/counters.py is the Python side.
#include <c10/core/CachingDeviceAllocator.h>

namespace {

using c10::CachingDeviceAllocator::DeviceStats;

constexpr int kAll = 0;  // of the pools in a StatArray

bool read(bool is_cuda, int index, DeviceStats& stats) {
  try {
    auto type = is_cuda ? c10::DeviceType::CUDA : c10::DeviceType::PrivateUse1;
    stats = c10::getDeviceAllocator(type)->getDeviceStats(index);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

extern "C" {

// `Levels.in_use`, or -1.
int64_t mp_in_use(bool is_cuda, int index) {
  DeviceStats s;
  if (!read(is_cuda, index, s)) return -1;
  return s.requested_bytes[kAll].current - s.active_bytes[kAll].current +
         s.allocated_bytes[kAll].current;
}

// Writes the fields of a `Reading`, and then every peak. Returns how many numbers that was.
int mp_counters(bool is_cuda, int index, int64_t* out) {
  DeviceStats s;
  if (!read(is_cuda, index, s)) return 0;
  int64_t* next = out;
  auto levels = {&s.requested_bytes, &s.allocated_bytes, &s.reserved_bytes, &s.active_bytes};
  for (auto* level : levels) *next++ = (*level)[kAll].current;
  for (auto* level : levels) *next++ = (*level)[kAll].peak;
  *next++ = s.allocation[kAll].allocated;
  *next++ = s.requested_bytes[kAll].allocated;
  // Stands for the peaks of segments and of private pools, which only rise when this does.
  *next++ = s.reserved_bytes[kAll].allocated;
  for (auto* pools : {&s.allocation, &s.active, &s.inactive_split, &s.allocated_bytes,
                      &s.active_bytes, &s.inactive_split_bytes, &s.requested_bytes})
    for (auto& pool : *pools) *next++ = pool.peak;
  *next++ = s.oversize_allocations.peak;
  return next - out;
}
}
