#include "machine.h"

#include <pthread.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <optional>

#include "api.h"
#include "ledger.h"

namespace memprofile {
namespace {

struct State {
  std::recursive_mutex mutex;
  Model model;
  std::string ledger_path;
  Ledger ledger;
  bool ledger_is_open = false;
  std::optional<std::vector<int>> visible;  // read once, as the real driver does
  bool context[kDevices] = {};
  bool forked_with_context = false;
};

// Never destroyed: torch frees memory while the process exits.
State& state = *new State;

bool has_any_context() { return std::count(state.context, state.context + kDevices, true) > 0; }

void after_fork_in_child() {
  new (&state.mutex) std::recursive_mutex;
  state.ledger.forget_row();
  state.forked_with_context = has_any_context();
  if (!state.forked_with_context) state.visible.reset();
}

const int fork_handlers = pthread_atfork([] { state.mutex.lock(); }, [] { state.mutex.unlock(); },
                                         after_fork_in_child);

// Opened on first use, since most processes of a run never touch a device.
bool open_ledger() {
  if (state.ledger_is_open) return true;
  state.ledger_is_open = state.ledger.open(state.ledger_path.c_str());
  if (!state.ledger_is_open) {
    fprintf(stderr, "pytest-memprofile: cannot open %s (%s); has the run ended?\n",
            state.ledger_path.c_str(), strerror(errno));
  }
  return state.ledger_is_open;
}

int gpu_named(const std::string& selector) {
  for (int gpu = 0; gpu < state.model.count; ++gpu) {
    bool by_uuid = selector.size() > strlen("GPU-") && uuid_of(gpu).starts_with(selector);
    if (by_uuid || selector == std::to_string(gpu)) return gpu;
  }
  return -1;
}

const std::vector<int>& visible() {
  if (state.visible) return *state.visible;
  std::vector<int>& gpus = state.visible.emplace();
  const char* list = getenv("CUDA_VISIBLE_DEVICES");
  for (int gpu = 0; !list && gpu < state.model.count; ++gpu) gpus.push_back(gpu);
  while (list && *list) {
    list += strspn(list, " ");
    size_t length = strcspn(list, ",");
    int gpu = gpu_named(std::string(list, length));
    if (gpu < 0 || std::count(gpus.begin(), gpus.end(), gpu)) break;
    gpus.push_back(gpu);
    list += length + (list[length] == ',');
  }
  return gpus;
}

int charge(int device, int64_t bytes) {
  if (!open_ledger() || !state.ledger.has_row()) return kNotInitialised;
  bool taken = state.ledger.take(gpu_of(device), bytes, state.model.total_bytes);
  return taken ? kSuccess : kOutOfMemory;
}

// For a process that runs pytest twice: what it holds moves to the second run's ledger.
bool move_to_new_ledger() {
  int64_t held[kDevices];
  for (int gpu = 0; gpu < kDevices; ++gpu) held[gpu] = state.ledger.used_here(gpu);
  if (!open_ledger() || !state.ledger.has_row()) return false;
  for (int gpu = 0; gpu < kDevices; ++gpu) state.ledger.add(gpu, held[gpu]);
  return true;
}

}  // namespace

std::unique_lock<std::recursive_mutex> locked() { return std::unique_lock(state.mutex); }

const std::string& ledger_path() { return state.ledger_path; }

const Model& model() { return state.model; }

std::string uuid_of(int gpu) {
  char text[48];
  snprintf(text, sizeof text, "GPU-%02x000000-0000-0000-0000-000000000000", gpu);
  return text;
}

int& current_device() {
  thread_local int device = 0;
  return device;
}

int device_count() {
  auto lock = locked();
  return visible().size();
}

int gpu_of(int device) {
  auto lock = locked();
  return visible()[device];
}

int check_device(int device) {
  if (state.forked_with_context) return kNotInitialised;
  if (device_count() == 0) return kNoDevice;
  return 0 <= device && device < device_count() ? kSuccess : kInvalidDevice;
}

bool has_context(int device) {
  auto lock = locked();
  return check_device(device) == kSuccess && state.context[device];
}

int make_context(int device) {
  auto lock = locked();
  if (int status = check_device(device)) return status;
  if (state.context[device]) return kSuccess;
  int status = charge(device, state.model.context_bytes);
  state.context[device] = status == kSuccess;
  return status;
}

int take_memory(int device, int64_t bytes) {
  auto lock = locked();
  if (int status = make_context(device)) return status;
  return bytes < 0 ? kOutOfMemory : charge(device, bytes);
}

void give_back_memory(int device, int64_t bytes) {
  auto lock = locked();
  if (!state.forked_with_context) state.ledger.add(gpu_of(device), -bytes);
}

int64_t used_bytes(int gpu) {
  auto lock = locked();
  if (!open_ledger()) return state.model.total_bytes;
  state.ledger.reclaim();
  return state.ledger.used(gpu);
}

std::vector<ProcessUse> processes_on(int gpu) {
  auto lock = locked();
  std::vector<ProcessUse> found;
  if (!open_ledger()) return found;
  state.ledger.each_process(gpu, [&](int pid, int64_t bytes) { found.push_back({pid, bytes}); });
  return found;
}

// Returns 0 if the process is already using devices of another kind.
API int mp_cuda_configure(const char* ledger, const char* name, int count, int64_t total_bytes,
                          int64_t context_bytes, int major, int minor, int multiprocessors) {
  auto lock = locked();
  Model wanted{name, count, total_bytes, context_bytes, major, minor, multiprocessors};
  if (wanted == state.model && ledger == state.ledger_path) return 1;
  if (has_any_context() && wanted != state.model) return 0;
  state.model = wanted;
  state.ledger_path = ledger;
  state.ledger_is_open = false;
  if (has_any_context()) return move_to_new_ledger();
  state.visible.reset();
  return 1;
}

}  // namespace memprofile
