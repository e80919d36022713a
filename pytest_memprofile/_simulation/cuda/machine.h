// The run's GPUs, and this process's use of them. A "gpu" is numbered as NVML does, and a "device"
// as the process sees it, through CUDA_VISIBLE_DEVICES.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

namespace memprofile {

struct Model {
  std::string name;
  int count = 0;
  int64_t total_bytes = 0;
  int64_t context_bytes = 0;
  int major = 0;
  int minor = 0;
  int multiprocessors = 0;

  bool operator==(const Model&) const = default;
};

struct ProcessUse {
  int pid;
  int64_t bytes;
};

// One lock for all of the driver's state. The functions below take it themselves.
std::unique_lock<std::recursive_mutex> locked();

const std::string& ledger_path();
const Model& model();
std::string uuid_of(int gpu);

int& current_device();  // of this thread
int device_count();
int gpu_of(int device);

// These return a Status.
int check_device(int device);
int make_context(int device);
int take_memory(int device, int64_t bytes);

bool has_context(int device);
void give_back_memory(int device, int64_t bytes);

// Of every live process of the run.
int64_t used_bytes(int gpu);
std::vector<ProcessUse> processes_on(int gpu);

}  // namespace memprofile
