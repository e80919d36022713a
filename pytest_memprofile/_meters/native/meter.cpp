// Wraps torch's CPU allocator. What is allocated inside a scope is a virtual device's memory: it is
// tagged with an owner and counted against the device's capacity. All else is host memory, which
// only a default account counts.
// Links against libc10 alone; library.py is the Python side.
#include <c10/core/CPUAllocator.h>
#include <c10/util/Exception.h>
#include <pthread.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <memory_resource>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "ledger.h"
#include "python_call.h"

namespace memprofile {
namespace {

constexpr int kHost = -1;
constexpr int64_t kNever = INT64_MAX;
constexpr int32_t kOnHost = -1;  // as a generation: the block is counted, but is on no device

// Python reads these fields in place. Never freed: a block may outlive its instance.
struct Account {
  int64_t live[kDevices] = {};
  int64_t peak[kDevices] = {};     // since it was last taken
  int64_t highest[kDevices] = {};  // ever
  int64_t blocks[kDevices] = {};
  int64_t blocks_ever[kDevices] = {};
  int64_t bytes_ever[kDevices] = {};
  int64_t trace_from = kNever;
  int64_t own_device = 0;
  int64_t refused = 0, free_when_refused = 0, refused_site = 0;  // of the largest refusal
  int64_t has_own_threads = 0;  // each of which enters a scope, so other Python threads are not its
};

struct Scope {
  Account* account = nullptr;
  int device = kHost;
  int pool = 0;            // a tag by which blocks are put to sleep
  bool untouched = false;  // the caller promises to leave most pages alone
  const void* thread = nullptr;
  // Inner scopes share a call's number. The outermost counts what was allocated under it.
  int64_t call = 0, call_live = 0, call_peak = 0;
};

// The layout is shared with library.py.
struct Block {
  void* address;
  int64_t size;
  int64_t serial;
  int64_t call;
  Account* account;
  int32_t device, pool, site, generation;
  bool mapped, untouched, asleep;
};

// The traced blocks that have been freed since an account's peak.
struct PeakRecord {
  int64_t serial = 0;
  std::vector<Block> freed;
};

struct State {
  std::mutex mutex;
  c10::Allocator* inner = nullptr;
  Ledger ledger;
  int64_t capacity = 0;
  int64_t host_limit = 0;
  int64_t map_from = 0;
  int32_t generation = 0;  // blocks of an earlier ledger, or of a parent process, are not in ours
  void* name_site = nullptr;  // a Python function

  std::vector<Scope> scopes;  // of all threads, oldest first
  Scope unscoped;  // with the default account, and the thread that opened it
  int64_t calls = 0;
  // Pooled: small nodes between the tensors would cost a malloc each, and fragment the heap.
  std::pmr::unsynchronized_pool_resource nodes;
  std::pmr::unordered_map<void*, Block> blocks{&nodes};
  std::unordered_map<Account*, PeakRecord> peaks;
  std::unordered_map<Account*, std::unordered_map<int32_t, Block>> largest;  // by site
  int64_t serial = 0;
  Account process;
  int64_t heap_bytes = 0, mapped_bytes = 0, backed_bytes = 0;
};

State& state = *new State;  // outlives every tensor
thread_local char this_thread;
using Lock = std::lock_guard<std::mutex>;

Scope* own_scope() {
  for (auto it = state.scopes.rbegin(); it != state.scopes.rend(); ++it)
    if (it->thread == &this_thread) return &*it;
  return nullptr;
}

// A thread with no scope, such as an operator's helper, works for whoever entered one last.
Scope& current_scope() {
  if (Scope* own = own_scope()) return *own;
  for (auto it = state.scopes.rbegin(); it != state.scopes.rend(); ++it)
    if (!it->account || !it->account->has_own_threads || !is_python_thread()) return *it;
  return state.unscoped;
}

void count(Account& account, int device, int64_t bytes) {
  int64_t live = account.live[device] += bytes;
  account.peak[device] = std::max(account.peak[device], live);
  account.highest[device] = std::max(account.highest[device], live);
  account.blocks[device] += bytes > 0 ? 1 : -1;
  if (bytes < 0) return;
  account.blocks_ever[device] += 1;
  account.bytes_ever[device] += bytes;
}

Scope* scope_of_call(int64_t call) {
  for (Scope& scope : state.scopes)
    if (call && scope.call == call) return &scope;
  return nullptr;
}

void count(const Block& block, int sign) {
  int64_t bytes = sign * block.size;
  if (block.account) count(*block.account, block.device, bytes);
  if (block.generation == kOnHost) return;
  (block.mapped ? state.mapped_bytes : state.heap_bytes) += bytes;
  if (!block.untouched) state.backed_bytes += bytes;
  if (Scope* scope = scope_of_call(block.call))
    scope->call_peak = std::max(scope->call_peak, scope->call_live += bytes);
  if (block.generation == state.generation) count(state.process, block.device, bytes);
}

double mebibytes(int64_t bytes) { return std::floor(bytes * 100.0 / (1 << 20)) / 100; }

void take_from_device(int device, int64_t size) {
  TORCH_CHECK(state.ledger.has_row(), "too many processes share the virtual device");
  if (state.ledger.take(device, size, state.capacity)) return;
  C10_THROW_ERROR(
      OutOfMemoryError,
      c10::str("Virtual device ", device, " is out of memory. Tried to allocate ", mebibytes(size),
               " MiB; ", mebibytes(state.capacity - state.ledger.used(device)), " MiB of ",
               mebibytes(state.capacity), " MiB are free. --memprofile-device sets its size."));
}

void* obtain(const Block& block) {
  if (!block.mapped) return state.inner->raw_allocate(block.size);
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;  // costs nothing until it is touched
  void* address = mmap(nullptr, block.size, PROT_READ | PROT_WRITE, flags, -1, 0);
  TORCH_CHECK_WITH(OutOfMemoryError, address != MAP_FAILED, "The host cannot map ", block.size,
                   " bytes for the virtual device: ", std::strerror(errno));
  return address;
}

void note_free(const Block& block) {
  auto record = state.peaks.find(block.account);
  if (record != state.peaks.end() && block.serial <= record->second.serial)
    record->second.freed.push_back(block);
}

void note_peak(const Block& block) {
  Account& account = *block.account;
  if (account.trace_from == kNever || block.device != account.own_device) return;
  if (account.live[block.device] < account.peak[block.device]) return;
  PeakRecord& record = state.peaks[&account];
  record.serial = block.serial;
  record.freed.clear();
}

void release(void* address) {
  int64_t mapped_size = 0;
  {
    Lock lock(state.mutex);
    if (auto found = state.blocks.find(address); found != state.blocks.end()) {
      const Block& block = found->second;
      count(block, -1);
      if (block.generation == state.generation && !block.asleep)
        state.ledger.add(block.device, -block.size);
      if (block.site) note_free(block);
      if (block.mapped) mapped_size = block.size;
      state.blocks.erase(found);
    }
  }
  if (mapped_size)
    munmap(address, mapped_size);
  else
    state.inner->raw_deallocate(address);
}

// What Python is to be asked once our lock is free, since that takes the GIL.
struct Naming {
  bool is_possible = false;  // not in a helper thread, which could wait for the GIL for ever
  bool is_wanted = false;
  Account* refused = nullptr;
};

void place_on_device(Block& block, const Scope& scope, Naming& naming) {
  int64_t size = block.size;
  block.device = scope.device;
  block.pool = scope.pool;
  block.call = scope.thread == &this_thread ? scope.call : 0;
  block.generation = state.generation;
  block.mapped = scope.untouched || size >= state.map_from;
  block.untouched = scope.untouched;
  try {
    take_from_device(block.device, size);
  } catch (const c10::OutOfMemoryError&) {
    if (Account* account = block.account; account && size > account->refused) {
      account->refused = size;
      account->free_when_refused = state.capacity - state.ledger.used(block.device);
      account->refused_site = 0;
      naming.refused = account;
    }
    throw;
  }
  try {
    TORCH_CHECK_WITH(OutOfMemoryError,
                     block.untouched || state.backed_bytes + size <= state.host_limit,
                     "The virtual device has room for ", mebibytes(size),
                     " MiB more, but this host does not. Use --memprofile-dry-run.");
    block.address = obtain(block);
  } catch (...) {
    state.ledger.add(block.device, -size);
    throw;
  }
}

// Returns null for memory that nobody counts.
void* allocate_counted(int64_t size, Naming& naming) {
  Lock lock(state.mutex);
  const Scope& scope = current_scope();
  Block block = {};
  block.size = size;
  block.account = scope.account;
  naming.is_possible = scope.thread == &this_thread;
  if (scope.device != kHost) {
    place_on_device(block, scope, naming);
  } else if (&scope == &state.unscoped && scope.account) {
    block.generation = kOnHost;
    block.address = obtain(block);
  } else {
    return nullptr;
  }
  block.serial = ++state.serial;
  count(block, +1);
  state.blocks.emplace(block.address, block);
  if (block.account) {
    note_peak(block);
    naming.is_wanted = size >= block.account->trace_from;
  }
  return block.address;
}

struct Meter final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    Naming naming;
    void* address = nullptr;
    try {
      if (size) address = allocate_counted(size, naming);
    } catch (const c10::OutOfMemoryError&) {
      if (naming.refused && naming.is_possible)
        naming.refused->refused_site = call_python(state.name_site);
      throw;
    }
    if (!address) return state.inner->allocate(size);
    if (naming.is_wanted && naming.is_possible) {
      int32_t site = call_python(state.name_site);
      Lock lock(state.mutex);
      Block& block = state.blocks.at(address);
      block.site = site;
      Block& largest = state.largest[block.account][site];
      if (block.size > largest.size) largest = block;
    }
    return {address, address, &release, c10::Device(c10::DeviceType::CPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};

void start_generation() {
  ++state.generation;
  state.process = {};
}

void after_fork_in_child() {
  state.ledger.forget_row();
  start_generation();
  state.scopes.clear();  // a child's tensors are not its parent's instance's
  state.unscoped = {};
  state.mutex.unlock();
}

int64_t copy_out(const std::vector<Block>& found, Block* out, int64_t room) {
  std::copy_n(found.begin(), std::min<int64_t>(found.size(), room), out);
  return found.size();
}

}  // namespace

extern "C" {

// Returns 0, or an errno.
int mp_attach(const char* ledger, int64_t capacity, int64_t host_limit, int64_t map_from,
              void* name_site) {
  Lock lock(state.mutex);
  if (!state.ledger.open(ledger)) return errno;
  start_generation();
  state.capacity = capacity;
  state.host_limit = host_limit;
  state.map_from = map_from;
  state.name_site = name_site;
  if (!state.inner) {
    state.inner = c10::GetCPUAllocator();
    c10::SetCPUAllocator(new Meter, /*priority=*/1);
    pthread_atfork([] { state.mutex.lock(); }, [] { state.mutex.unlock(); }, after_fork_in_child);
  }
  return 0;
}

Account* mp_new_account() { return new Account; }
Account* mp_process_account() { return &state.process; }

void mp_enter(Account* account, int device) {
  Lock lock(state.mutex);
  Scope scope{account, device, 0, false, &this_thread};
  if (Scope* outer = own_scope(); outer && outer->account == account) {
    scope.pool = outer->pool;
    scope.call = outer->call;
  }
  state.scopes.push_back(scope);
}

// The account gets what is allocated outside any scope. Returns the one that did until now.
Account* mp_set_default(Account* account) {
  Lock lock(state.mutex);
  state.unscoped.thread = &this_thread;
  return std::exchange(state.unscoped.account, account);
}

void mp_begin_call() {
  Lock lock(state.mutex);
  if (Scope* own = own_scope()) {
    own->call = ++state.calls;
    own->call_live = own->call_peak = 0;
  }
}

int64_t mp_call_bytes(bool at_peak) {
  Lock lock(state.mutex);
  Scope* own = own_scope();
  return !own ? 0 : at_peak ? own->call_peak : own->call_live;
}

void mp_give_up(Account* account, void* address) {
  Lock lock(state.mutex);
  auto found = state.blocks.find(address);
  if (found == state.blocks.end() || found->second.account != account) return;
  count(*account, found->second.device, -found->second.size);
  found->second.account = nullptr;
}

// Enters a copy of the current scope. Negative arguments leave a property as it is.
void mp_enter_like(bool on_host, int pool, int untouched) {
  Lock lock(state.mutex);
  Scope scope = current_scope();
  scope.thread = &this_thread;
  if (on_host) scope.device = kHost;
  if (pool >= 0) scope.pool = pool;
  if (untouched >= 0) scope.untouched = untouched;
  state.scopes.push_back(scope);
}

void mp_exit() {
  Lock lock(state.mutex);
  if (Scope* own = own_scope()) state.scopes.erase(state.scopes.begin() + (own - &state.scopes[0]));
}

int mp_current_device() {
  Lock lock(state.mutex);
  return current_scope().device;
}

// Outside any scope, this puts all of the process's later allocations on the device.
void mp_select_device(int device) {
  Lock lock(state.mutex);
  Scope* own = own_scope();
  (own ? *own : state.unscoped).device = device;
}

int64_t mp_take_peak(Account* account, int device) {
  Lock lock(state.mutex);
  int64_t peak = account->peak[device];
  account->peak[device] = account->live[device];
  return peak;
}

int64_t mp_serial() {
  Lock lock(state.mutex);
  return state.serial;
}

int64_t mp_device_used(int device) {
  Lock lock(state.mutex);
  state.ledger.reclaim();
  return state.ledger.used(device);
}

int64_t mp_process_used(int device) {
  Lock lock(state.mutex);
  return state.ledger.used_here(device);
}

// The device of the live block that starts at this address, or kHost.
int mp_device_of(void* address) {
  Lock lock(state.mutex);
  auto found = state.blocks.find(address);
  bool is_on_host = found == state.blocks.end() || found->second.generation == kOnHost;
  return is_on_host ? kHost : found->second.device;
}

int64_t mp_host_bytes(bool with_mapped) {
  Lock lock(state.mutex);
  return state.heap_bytes + (with_mapped ? state.mapped_bytes : 0);
}

// Lists the account's live blocks, or everyone's. Returns how many there are.
int64_t mp_blocks(Account* account, Block* out, int64_t room) {
  Lock lock(state.mutex);
  std::vector<Block> found;
  for (auto& [address, block] : state.blocks)
    if (account ? block.account == account : block.generation == state.generation)
      found.push_back(block);
  return copy_out(found, out, room);
}

// Lists the traced blocks that were alive at the account's peak, and forgets that peak if they fit.
int64_t mp_take_peak_blocks(Account* account, Block* out, int64_t room) {
  Lock lock(state.mutex);
  auto record = state.peaks.find(account);
  if (record == state.peaks.end()) return 0;
  std::vector<Block> found = record->second.freed;
  for (auto& [address, block] : state.blocks)
    if (block.account == account && block.site && block.serial <= record->second.serial)
      found.push_back(block);
  std::erase_if(found, [&](const Block& block) { return block.device != account->own_device; });
  if (static_cast<int64_t>(found.size()) <= room) state.peaks.erase(record);
  return copy_out(found, out, room);
}

// Lists the largest block that each site has made for the account, and forgets them if they fit.
int64_t mp_take_largest_blocks(Account* account, Block* out, int64_t room) {
  Lock lock(state.mutex);
  std::vector<Block> found;
  for (auto& [site, block] : state.largest[account]) found.push_back(block);
  if (static_cast<int64_t>(found.size()) <= room) state.largest.erase(account);
  return copy_out(found, out, room);
}

// As on a real device, sleep frees device memory while the allocator's counts stay as they were.
// Returns false if the device has no room to wake the whole pool.
bool mp_set_asleep(int pool, bool asleep) {
  Lock lock(state.mutex);
  for (auto& [address, block] : state.blocks) {
    if (block.pool != pool || block.asleep == asleep || block.generation != state.generation)
      continue;
    try {
      asleep ? state.ledger.add(block.device, -block.size)
             : take_from_device(block.device, block.size);
    } catch (const c10::Error&) {
      return false;
    }
    block.asleep = asleep;
  }
  return true;
}
}

}  // namespace memprofile
