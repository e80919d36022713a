// Works the native meter from many threads, for the sanitizers to watch. Exits 0 if it balances.
#include <sys/wait.h>

#include <cstdio>
#include <random>
#include <thread>

#include "../../pytest_memprofile/_meters/native/meter.cpp"

// A stand-in for Python, which names every site 1.
extern "C" {
int Py_IsInitialized() { return 1; }
int PyGILState_Ensure() { return 0; }
void PyGILState_Release(int) {}
void* PyGILState_GetThisThreadState() { return nullptr; }
void* PyObject_CallNoArgs(void* function) { return function; }
long PyLong_AsLong(void*) { return 1; }
void Py_DecRef(void*) {}
void PyErr_Fetch(void** type, void** value, void** traceback) { *type = *value = *traceback = 0; }
void PyErr_Restore(void*, void*, void*) {}
int Py_AddPendingCall(int (*)(void*), void*) { return 0; }
}

using namespace memprofile;

constexpr int kOwners = 4, kHelpers = 2, kSteps = 3000;
constexpr int64_t kCapacity = 1 << 20, kMapFrom = 1 << 16;

std::mutex exchange_mutex;
c10::DataPtr exchange[32];  // through which threads free each other's blocks
std::atomic<int> refused;
Account* accounts[kOwners];

void allocate_one(std::mt19937& random) {
  size_t size = random() % (2 * kMapFrom);
  try {
    c10::DataPtr data = c10::GetCPUAllocator()->allocate(size);
    if (size) std::memset(data.get(), 1, size);
    std::lock_guard<std::mutex> lock(exchange_mutex);
    std::swap(data, exchange[random() % std::size(exchange)]);
  } catch (const c10::OutOfMemoryError&) {
    ++refused;
  }
}

void work(int seed, Account* account) {
  std::mt19937 random(seed);
  Block listed[4];
  for (int step = 0; step < kSteps; ++step) {
    if (account) mp_enter(account, random() % 2);
    mp_enter_like(random() % 8 == 0, random() % 3, random() % 4 == 0);
    allocate_one(random);
    mp_exit();
    switch (random() % 16) {
      case 0: mp_blocks(account, listed, std::size(listed)); break;
      case 1: mp_take_peak_blocks(accounts[0], listed, std::size(listed)); break;
      case 2: mp_take_peak(accounts[0], 0); break;
      case 3: mp_device_used(0); break;
      case 4: mp_set_asleep(1, random() % 2); break;
      case 5: c10::GetCPUAllocator()->raw_deallocate(nullptr); break;
      default: allocate_one(random);
    }
    if (account) mp_exit();
  }
}

int main(int, char** arguments) {
  if (mp_attach(arguments[1], kCapacity, kNever, kMapFrom, &refused)) return 2;
  for (Account*& account : accounts) (account = mp_new_account())->trace_from = 1000;
  std::vector<std::thread> threads;
  for (int at = 0; at < kOwners + kHelpers; ++at)
    threads.emplace_back(work, at, at < kOwners ? accounts[at] : nullptr);
  for (auto& thread : threads) thread.join();

  pid_t child = fork();
  for (auto& data : exchange) data.clear();
  if (!child) _exit(mp_process_used(0) != 0);
  int status = 1;
  waitpid(child, &status, 0);

  int64_t left = std::abs(mp_device_used(0)) + std::abs(mp_device_used(1)) + mp_host_bytes(true);
  for (Account* account : accounts) left += std::abs(account->live[0]) + std::abs(account->live[1]);
  std::printf("left %ld, child %d, %s\n", left, status, refused ? "filled up" : "never full");
  return left || status;
}
