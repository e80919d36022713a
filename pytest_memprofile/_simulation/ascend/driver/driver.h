// What the parts of the stand-in Ascend driver share.
//
// Device memory is host memory that stays untouched until something writes it, and no kernel runs.
// The exported functions have the names, argument order and status codes of CANN's headers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <string>

namespace ascend {

constexpr int kOk = 0;
constexpr int kInvalidArgument = 100000;
constexpr int kInvalidDevice = 107001;
constexpr int kNoContext = 107002;
constexpr int kOutOfMemory = 207001;
constexpr int kFailure = 500000;

constexpr int64_t kMiB = 1 << 20;

// From the environment that ascend/__init__.py writes: NAME is MEMPROFILE_NPU_NAME there.
inline const char* text_setting(const char* name) {
  const char* value = getenv((std::string("MEMPROFILE_NPU_") + name).c_str());
  return value ? value : "";
}
inline int64_t setting(const char* name) { return atoll(text_setting(name)); }

// The calling thread's work since values.py last looked.
struct ThreadState {
  int64_t kernels_launched;
  bool copies_are_kernels;  // values.py will do the copying, so they are only counted
};
ThreadState& thread_state();

// workspaces.cpp makes these, as aclTensor.
struct Tensor {
  char* data;
  int type, element_bytes, rank;
  int64_t shape[8];
  bool is_row;  // one contiguous row
};

// devices.cpp. A device is numbered as the process sees it.
int current_device();
bool take_memory(int device, int64_t bytes);
void give_back_memory(int device, int64_t bytes);
int fail(int status, const std::string& message);
int refuse(const std::string& what);

// memory.cpp
bool is_dry_run();
void zero(void* address, size_t bytes);

// streams.cpp. Work runs at once, unless a graph is being captured or is waiting for an event.
int enqueue(std::function<int()> work);
void note_kernel();

}  // namespace ascend
