// Streams, events and graphs. All streams share one order, in which work is done as it is given.
//
// Work waits in two cases: a graph that is being captured keeps it for its replays, and a replay
// that has reached an external event holds up everything behind it until that event is recorded.
// A dry run keeps nothing, so its replays do nothing.
#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "driver.h"
#include "ledger.h"

namespace ascend {
namespace {

constexpr uint32_t kExternalEvent = 0x20, kEqual = 1, kFastLaunch = 1;
constexpr int kWaiting = -1;  // from work that must be tried again
constexpr int kNoReport = 107012;

using Work = std::function<int()>;
using Group = std::vector<Work>;  // may be replaced after the capture

struct Graph {
  std::list<Group> groups{1};
  int device = current_device();
  std::atomic<int64_t> kernels = 0;
  int64_t taken_bytes = 0;
};

// From hicann/runtime. A graph has a queue with an entry for each task (Stream::AllocSoftwareSqAddr),
// and holds a slot for each kernel's arguments (UmaArgLoader::Init).
int64_t cost_of(int64_t kernels) {
  constexpr int64_t kEntryBytes = 64, kSlotBytes = 6208;
  int64_t queue = std::bit_ceil(uint64_t(kernels + 1) * kEntryBytes);
  return std::clamp<int64_t>(queue, 32 << 10, 2 * kMiB) + kernels * kSlotBytes;
}

struct Event {
  bool external;
  std::shared_ptr<bool> recorded = std::make_shared<bool>();  // a graph may outlive the event
  int64_t nanoseconds = 0;
};

struct EventHandle {
  char bytes[64];
};

std::recursive_mutex mutex;
std::atomic<Graph*> capturing;
std::atomic<Group*> keeping;  // where new work goes, during a capture or an update
std::atomic<bool> blocked;
auto& queue = *new std::deque<Work>;

int (*run_python)(int64_t);
auto& finished_python = *new std::vector<int64_t>;

int run_queue() {
  std::lock_guard guard(mutex);
  int status = kOk;
  for (blocked = false; !queue.empty() && status == kOk; queue.pop_front()) {
    status = queue.front()();
    if (status == kWaiting) return blocked = true, kOk;
  }
  queue.clear();
  return status;
}

int new_stream(void** stream) {
  static std::atomic<uintptr_t> count;
  *stream = reinterpret_cast<void*>(++count << 4);
  return kOk;
}

// From hicann/runtime (TaskResManage::CreateTaskRes): a device's first eight streams for fast launches
// each have a pool of arguments. The preset's context has those of the two that torch_npu begins with.
void take_argument_pool(int device) {
  constexpr int kInContext = 2, kMostPools = 8;
  static std::atomic<int> counts[memprofile::kDevices];
  int count = ++counts[device];
  if (count > kInContext && count <= kMostPools) take_memory(device, 2 * kMiB);  // or it does without
}

int keep_in_new_group() {
  keeping = &capturing.load()->groups.emplace_back();
  return kOk;
}

}  // namespace

void note_kernel() {
  if (Graph* graph = capturing) ++graph->kernels;
}

int enqueue(Work work) {
  if (!keeping && !blocked) return work();
  std::lock_guard guard(mutex);
  if (is_dry_run()) return kOk;
  keeping ? keeping.load()->push_back(std::move(work)) : queue.push_back(std::move(work));
  return kOk;
}

extern "C" {

bool memprofile_work_waits() { return keeping || blocked; }
void memprofile_set_python_runner(int (*runner)(int64_t)) { run_python = runner; }

// Python keeps the work under its number, until memprofile_finished_work gives that back.
void memprofile_enqueue(int64_t number) {
  std::shared_ptr<void> owner(nullptr, [number](void*) { finished_python.push_back(number); });
  enqueue([number, owner] { return run_python(number); });
}
int64_t memprofile_finished_work() {
  std::lock_guard guard(mutex);
  if (finished_python.empty()) return 0;
  int64_t number = finished_python.back();
  finished_python.pop_back();
  return number;
}

int aclrtCreateStream(void** stream) { return new_stream(stream); }
int aclrtCreateStreamWithConfig(void** stream, uint32_t, uint32_t flags) {
  int device = current_device();
  if (device >= 0 && flags & kFastLaunch && setting("WORKSPACES")) take_argument_pool(device);
  return new_stream(stream);
}
int aclrtCtxGetCurrentDefaultStream(void** stream) { return *stream = nullptr, kOk; }
int aclrtStreamGetId(uintptr_t stream, int32_t* id) { return *id = stream >> 4, kOk; }
int aclrtStreamQuery(void*, int* busy) { return *busy = 0, kOk; }

int aclrtLaunchHostFunc(void*, void (*function)(void*), void* argument) {
  return enqueue([=] { return function(argument), kOk; });
}
int aclrtLaunchCallback(void (*function)(void*), void* argument, int, void* stream) {
  return aclrtLaunchHostFunc(stream, function, argument);
}
int aclrtProcessReport(int32_t) {  // callbacks have run already
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  return kNoReport;
}

int aclrtCreateEventWithFlag(Event** event, uint32_t flags) {
  *event = new Event{bool(flags & kExternalEvent)};
  return kOk;
}
int aclrtCreateEventExWithFlag(Event** event, uint32_t flags) {
  return aclrtCreateEventWithFlag(event, flags);
}
// Work finishes at once, so another process's event has always happened.
int aclrtIpcGetEventHandle(Event*, EventHandle* handle) { return *handle = {}, kOk; }
int aclrtIpcOpenEventHandle(EventHandle, Event** event) { return *event = new Event{}, kOk; }
int aclrtDestroyEvent(Event* event) { return delete event, kOk; }

int aclrtRecordEvent(Event* event, void*) {
  event->nanoseconds = std::chrono::steady_clock::now().time_since_epoch().count();
  if (!event->external) return kOk;
  if (capturing) return enqueue([recorded = event->recorded] { return *recorded = true, kOk; });
  *event->recorded = true;
  return run_queue();
}
int aclrtStreamWaitEvent(void*, Event* event) {
  if (!event->external || !capturing) return kOk;
  return enqueue([recorded = event->recorded] { return *recorded ? kOk : kWaiting; });
}
int aclrtResetEvent(Event* event, void*) {
  if (!event->external) return kOk;
  return enqueue([recorded = event->recorded] { return *recorded = false, kOk; });
}

// Later releases of torch_npu make an external event out of one word of memory.
int aclrtValueWrite(uint64_t* word, uint64_t value, uint32_t, void*) {
  if (capturing) return enqueue([=] { return *word = value, kOk; });
  *word = value;
  return run_queue();
}
int aclrtValueWait(uint64_t* word, uint64_t value, uint32_t comparison, void*) {
  if (comparison != kEqual) return refuse("a wait for anything but an equal value");
  return capturing ? enqueue([=] { return *word == value ? kOk : kWaiting; }) : kOk;
}

int aclrtQueryEventStatus(Event*, int* complete) { return *complete = 1, kOk; }
int aclrtQueryEventWaitStatus(Event*, int* waiting) { return *waiting = 0, kOk; }
int aclrtEventGetTimestamp(Event* event, uint64_t* microseconds) {
  return *microseconds = event->nanoseconds / 1000, kOk;
}
int aclrtEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  return *milliseconds = (end->nanoseconds - start->nanoseconds) / 1e6, kOk;
}

int aclmdlRICaptureBegin(void*, int) {
  if (capturing) return refuse("two graphs captured at once in one process");
  capturing = new Graph;
  return keep_in_new_group();
}
int aclmdlRICaptureGetInfo(void*, int* active, Graph** graph) {
  *active = capturing != nullptr;
  if (graph) *graph = capturing;
  return kOk;
}
int aclmdlRICaptureEnd(void*, Graph** graph) {
  keeping = nullptr;
  if (!(*graph = capturing.exchange(nullptr))) return kInvalidArgument;
  int64_t bytes = setting("WORKSPACES") ? cost_of((*graph)->kernels) : 0;
  if (!take_memory((*graph)->device, bytes)) return kOutOfMemory;
  (*graph)->taken_bytes = bytes;
  return kOk;
}
int aclmdlRIGetId(Graph* graph, uint32_t* id) { return *id = reinterpret_cast<uintptr_t>(graph), kOk; }

int aclmdlRICaptureTaskGrpBegin(void*) { return capturing ? keep_in_new_group() : kInvalidArgument; }
int aclmdlRICaptureTaskGrpEnd(void*, Group** group) {
  *group = keeping;
  return capturing ? keep_in_new_group() : kInvalidArgument;
}
int aclmdlRICaptureTaskUpdateBegin(void*, Group* group) {
  std::lock_guard guard(mutex);
  group->clear();
  keeping = group;
  return kOk;
}
int aclmdlRICaptureTaskUpdateEnd(void*) { return keeping = nullptr, kOk; }

// A group is read when its turn comes, since the update may follow the launch.
int aclmdlRIExecuteAsync(Graph* graph, void*) {
  std::lock_guard guard(mutex);
  for (Group& group : graph->groups) {
    queue.push_back([&group, next = size_t(0)]() mutable {
      for (; next < group.size(); ++next) {
        if (int status = group[next]()) return status;
      }
      return kOk;
    });
  }
  return run_queue();
}
int aclmdlRIDestroy(Graph* graph) {
  std::lock_guard guard(mutex);
  if (graph->taken_bytes) give_back_memory(graph->device, std::exchange(graph->taken_bytes, 0));
  if (!blocked) delete graph;  // or the queue may still point into it
  return kOk;
}

}  // extern "C"
}  // namespace ascend
