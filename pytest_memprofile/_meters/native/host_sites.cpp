// Wraps torch's CPU allocator, to remember the line that made each large host tensor.
// Links against libc10 alone; host_sites.py is the Python side.
#include <c10/core/CPUAllocator.h>
#include <pthread.h>

#include <mutex>
#include <unordered_map>

#include "python_call.h"

namespace memprofile {
namespace {

struct State {
  std::mutex mutex;
  c10::Allocator* inner = nullptr;
  size_t smallest = 0;
  void* name_site = nullptr;  // a Python function
  std::unordered_map<void*, int32_t> sites;
};

State& state = *new State;  // outlives every tensor
using Lock = std::lock_guard<std::mutex>;

void release(void* address) {
  {
    Lock lock(state.mutex);
    state.sites.erase(address);
  }
  state.inner->raw_deallocate(address);
}

struct HostSites final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    // An operator's helper thread could wait for the GIL for ever.
    if (size < state.smallest || !is_python_thread()) return state.inner->allocate(size);
    int32_t site = call_python(state.name_site);
    void* address = state.inner->raw_allocate(size);
    Lock lock(state.mutex);
    state.sites[address] = site;
    return {address, address, &release, c10::Device(c10::DeviceType::CPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};

}  // namespace

extern "C" {

void mp_follow_host(int64_t smallest, void* name_site) {
  state.smallest = smallest;
  state.name_site = name_site;
  state.inner = c10::GetCPUAllocator();
  c10::SetCPUAllocator(new HostSites, /*priority=*/1);
  auto unlock = [] { state.mutex.unlock(); };
  pthread_atfork([] { state.mutex.lock(); }, unlock, unlock);
}

int32_t mp_host_site(void* address) {
  Lock lock(state.mutex);
  auto found = state.sites.find(address);
  return found == state.sites.end() ? 0 : found->second;
}
}

}  // namespace memprofile
