// NVML, which sees every GPU and every process of the run, and makes no context.

#include <cstdio>

#include "api.h"
#include "machine.h"

namespace memprofile {
namespace {

enum { kInvalidArgument = 2, kNotOnThisGpu = 3, kNotFound = 6, kTooSmall = 7 };

using Gpu = intptr_t;  // its number plus one, so that no handle is null

int number_of(Gpu gpu) { return gpu - 1; }

int copy_text(const std::string& text, char* to, unsigned room) {
  return snprintf(to, room, "%s", text.c_str()) < static_cast<int>(room) ? kSuccess : kTooSmall;
}

}  // namespace

SUCCEEDS(nvmlInit)
SUCCEEDS(nvmlInit_v2)
SUCCEEDS(nvmlInitWithFlags)
SUCCEEDS(nvmlShutdown)

API const char* nvmlErrorString(int) { return "an error of the stand-in NVML"; }

API int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = model().count;
  return kSuccess;
}

API int nvmlDeviceGetHandleByIndex_v2(int number, Gpu* gpu) {
  *gpu = number + 1;
  return 0 <= number && number < model().count ? kSuccess : kInvalidArgument;
}

API int nvmlDeviceGetHandleByUUID(const char* uuid, Gpu* gpu) {
  for (int number = 0; number < model().count; ++number) {
    if (uuid_of(number) == uuid) return nvmlDeviceGetHandleByIndex_v2(number, gpu);
  }
  return kNotFound;
}

API int nvmlDeviceGetHandleByPciBusId_v2(const char* id, Gpu* gpu) {
  unsigned bus;
  if (sscanf(id, "%*x:%x", &bus) != 1) return kInvalidArgument;
  return nvmlDeviceGetHandleByIndex_v2(bus, gpu);
}

API int nvmlDeviceGetUUID(Gpu gpu, char* uuid, unsigned room) {
  return copy_text(uuid_of(number_of(gpu)), uuid, room);
}

API int nvmlDeviceGetName(Gpu, char* name, unsigned room) {
  return copy_text(model().name, name, room);
}

API int nvmlDeviceGetCudaComputeCapability(Gpu, int* major, int* minor) {
  *major = model().major;
  *minor = model().minor;
  return kSuccess;
}

struct Memory {
  uint64_t total, free, used;
};

API int nvmlDeviceGetMemoryInfo(Gpu gpu, Memory* memory) {
  memory->total = model().total_bytes;
  memory->used = used_bytes(number_of(gpu));
  memory->free = memory->total - memory->used;
  return kSuccess;
}

struct ProcessV1 {
  unsigned pid;
  uint64_t bytes;
};

struct Process {
  unsigned pid;
  uint64_t bytes;
  unsigned gpu_instance = -1, compute_instance = -1;  // no MIG
};

template <typename Row>
static int list_processes(Gpu gpu, unsigned* count, Row* rows) {
  std::vector<ProcessUse> processes = processes_on(number_of(gpu));
  unsigned room = *count;
  *count = processes.size();
  if (*count > room) return kTooSmall;
  for (auto [pid, bytes] : processes) *rows++ = {unsigned(pid), uint64_t(bytes)};
  return kSuccess;
}

API int nvmlDeviceGetComputeRunningProcesses(Gpu gpu, unsigned* count, ProcessV1* rows) {
  return list_processes(gpu, count, rows);
}

API int nvmlDeviceGetComputeRunningProcesses_v3(Gpu gpu, unsigned* count, Process* rows) {
  return list_processes(gpu, count, rows);
}

// torch looks these up before it reports that memory has run out. There is no NVLink.
API int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotOnThisGpu; }
API int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotOnThisGpu; }

}  // namespace memprofile
