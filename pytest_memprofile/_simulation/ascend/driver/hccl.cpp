// Collectives. Each message is a file beside the ledger, so a send never waits for its receiver.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <thread>
#include <vector>

#include "driver.h"
#include "reductions.h"

namespace ascend {
namespace {

constexpr int kHcclOutOfMemory = 3, kHcclInternal = 4;
constexpr size_t kRootInfoBytes = 4108, kNameBytes = 128;
constexpr uint32_t kDefaultBufferMiB = 200, kNotSet = 0xffffffff;
constexpr auto kPatience = std::chrono::minutes(30);

struct Config {
  char reserved[24];
  uint32_t buffer_mib;
};

struct Communicator {
  std::string name;
  uint32_t size, rank;
  int device;
  int64_t buffer_bytes;
  bool alone = setting("ONE_RANK");  // the others are taken to send what they are sent
  std::vector<uint64_t> sent = std::vector<uint64_t>(size), received = sent;

  std::string path(uint32_t from, uint32_t to, uint64_t number) const {
    return text_setting("LEDGER") + ("-" + name) + "-" + std::to_string(from) + "-" +
           std::to_string(to) + "-" + std::to_string(number);
  }
};

struct Buffer {
  char* data;
  uint64_t count;
  int type;

  size_t bytes() const { return count * element_bytes(type); }
  Buffer part(uint64_t start, uint64_t length) const {
    return {data + start * element_bytes(type), length, type};
  }
  // Both ends of a message decide alike, by the rule that values.py has for tensors.
  bool is_left_out() const {
    static const int64_t floats = setting("LARGE_FLOAT"), integers = setting("LARGE_INTEGER");
    return !count || (is_dry_run() && int64_t(count) >= (is_float(type) ? floats : integers));
  }
};
using Parts = std::vector<Buffer>;  // one for each rank

struct SendRecvItem {
  int is_receive;
  char* data;
  uint64_t count;
  int type;
  uint32_t peer;
};

thread_local int open_groups;
thread_local std::vector<std::function<int()>> held_receives;

int send(Communicator* comm, uint32_t to, Buffer buffer) {
  if (buffer.is_left_out()) return kOk;
  std::string path = comm->path(comm->rank, to, comm->sent[to]++), draft = path + ".draft";
  std::ofstream file(draft, std::ios::binary);
  file.write(buffer.data, buffer.bytes());
  file.close();
  if (file && rename(draft.c_str(), path.c_str()) == 0) return kOk;
  return fail(kHcclInternal, "cannot write " + draft + "; set TMPDIR to a folder with free space");
}

int receive(Communicator* comm, uint32_t from, Buffer buffer) {
  if (buffer.is_left_out() || (comm->alone && comm->received[from] == comm->sent[from])) {
    return zero(buffer.data, buffer.bytes()), kOk;
  }
  uint64_t number = comm->received[from]++;
  std::string path = comm->alone ? comm->path(comm->rank, from, number)
                                 : comm->path(from, comm->rank, number);
  auto deadline = std::chrono::steady_clock::now() + kPatience;
  for (int pause = 50; access(path.c_str(), F_OK) != 0; pause = std::min(2 * pause, 2000)) {
    if (std::chrono::steady_clock::now() > deadline) {
      return fail(kHcclInternal, "rank " + std::to_string(from) + " never joined the collective");
    }
    std::this_thread::sleep_for(std::chrono::microseconds(pause));
  }
  std::ifstream(path, std::ios::binary).read(buffer.data, buffer.bytes());
  unlink(path.c_str());
  return kOk;
}

// Every collective is one of these two. Our own part takes the same road, so it may be in place.
int exchange(Communicator* comm, Parts outgoing, Parts incoming) {
  return enqueue([=] {
    int status = kOk;
    for (uint32_t to = 0; to < comm->size && !status; ++to) status = send(comm, to, outgoing[to]);
    for (uint32_t from = 0; from < comm->size && !status; ++from) {
      status = receive(comm, from, incoming[from]);
    }
    return status;
  });
}

int reduce(Communicator* comm, Parts outgoing, Buffer result, int operation) {
  return enqueue([=] {
    int status = kOk;
    for (uint32_t to = 0; to < comm->size && !status; ++to) status = send(comm, to, outgoing[to]);
    if (status || result.is_left_out()) return zero(result.data, result.bytes()), status;
    std::vector<char> all(comm->size * result.bytes());
    for (uint32_t from = 0; from < comm->size && !status; ++from) {
      status = receive(comm, from, {&all[from * result.bytes()], result.count, result.type});
    }
    if (status || combine(all.data(), comm->size, result.data, result.count, result.type, operation)) {
      return status;
    }
    return refuse("a reduction of HCCL's data type " + std::to_string(result.type));
  });
}

Parts whole(Communicator* comm, Buffer buffer) { return Parts(comm->size, buffer); }

Parts only(Communicator* comm, uint32_t rank, Buffer buffer) {
  Parts parts = whole(comm, buffer.part(0, 0));
  parts[rank] = buffer;
  return parts;
}

Parts evenly(Communicator* comm, Buffer first) {
  Parts parts;
  for (uint32_t rank = 0; rank < comm->size; ++rank) {
    parts.push_back(first.part(rank * first.count, first.count));
  }
  return parts;
}

Parts unevenly(Communicator* comm, char* data, const uint64_t* counts, const uint64_t* starts,
               int type) {
  Parts parts;
  for (uint32_t rank = 0; rank < comm->size; ++rank) {
    parts.push_back(Buffer{data, 0, type}.part(starts[rank], counts[rank]));
  }
  return parts;
}

// CANN documents two buffers of HCCL_BUFFSIZE for each communicator.
int create(std::string name, uint32_t size, uint32_t rank, const Config* config, Communicator** out) {
  const char* stated = getenv("HCCL_BUFFSIZE");
  int64_t mib = stated ? atoll(stated) : kDefaultBufferMiB;
  if (config && config->buffer_mib != kNotSet) mib = config->buffer_mib;
  int64_t bytes = size > 1 ? 2 * mib * kMiB : 0;
  if (!take_memory(current_device(), bytes)) {
    return fail(kHcclOutOfMemory, "the virtual NPU is out of memory for HCCL's buffers");
  }
  *out = new Communicator{std::move(name), size, rank, current_device(), bytes};
  return kOk;
}

}  // namespace

extern "C" {

int HcclGetRootInfo(char* info) {
  static std::atomic<int> count;
  memset(info, 0, kRootInfoBytes);
  snprintf(info, kNameBytes, "hccl%d.%d", getpid(), count++);
  return kOk;
}
int HcclCommInitRootInfoConfig(uint32_t size, const char* info, uint32_t rank, const Config* config,
                               Communicator** comm) {
  return create(info, size, rank, config, comm);
}
int HcclCommInitRootInfo(uint32_t size, const char* info, uint32_t rank, Communicator** comm) {
  return create(info, size, rank, nullptr, comm);
}
int HcclCreateSubCommConfig(Communicator** parent, uint32_t size, uint32_t* ranks, uint64_t id,
                            uint32_t rank, const Config* config, Communicator** comm) {
  std::string name = (*parent)->name + "." + std::to_string(id) + "." + std::to_string(ranks[0]);
  return create(name, size, rank, config, comm);
}
// The structure stays, since a graph may still name it.
int HcclCommDestroy(Communicator* comm) {
  give_back_memory(comm->device, comm->buffer_bytes);
  comm->buffer_bytes = 0;
  return kOk;
}
int HcclGetCommName(Communicator* comm, char* name) {
  return snprintf(name, kNameBytes, "%s", comm->name.c_str()), kOk;
}
int HcclGetCommAsyncError(Communicator*, int* error) { return *error = kOk; }
const char* HcclGetErrorString(int) { return "an error of the virtual NPU's HCCL"; }
uint32_t HcclGetCommConfigCapability() { return 12; }  // how many fields of the config it knows

int HcclAllReduce(char* in, char* out, uint64_t count, int type, int operation, Communicator* comm) {
  return reduce(comm, whole(comm, {in, count, type}), {out, count, type}, operation);
}
int HcclReduce(char* in, char* out, uint64_t count, int type, int operation, uint32_t root,
               Communicator* comm) {
  Buffer result{out, comm->rank == root ? count : 0, type};
  return reduce(comm, only(comm, root, {in, count, type}), result, operation);
}
int HcclReduceScatter(char* in, char* out, uint64_t count, int type, int operation,
                      Communicator* comm) {
  return reduce(comm, evenly(comm, {in, count, type}), {out, count, type}, operation);
}
int HcclReduceScatterV(char* in, uint64_t* counts, uint64_t* starts, char* out, uint64_t count,
                       int type, int operation, Communicator* comm) {
  return reduce(comm, unevenly(comm, in, counts, starts, type), {out, count, type}, operation);
}
int HcclAllGather(char* in, char* out, uint64_t count, int type, Communicator* comm) {
  return exchange(comm, whole(comm, {in, count, type}), evenly(comm, {out, count, type}));
}
int HcclAllGatherV(char* in, uint64_t count, char* out, uint64_t* counts, uint64_t* starts, int type,
                   Communicator* comm) {
  return exchange(comm, whole(comm, {in, count, type}), unevenly(comm, out, counts, starts, type));
}
int HcclBroadcast(char* data, uint64_t count, int type, uint32_t root, Communicator* comm) {
  Parts outgoing = whole(comm, {data, comm->rank == root ? count : 0, type});
  outgoing[root].count = 0;
  return exchange(comm, outgoing, only(comm, root, {data, comm->rank == root ? 0 : count, type}));
}
int HcclScatter(char* in, char* out, uint64_t count, int type, uint32_t root, Communicator* comm) {
  Parts outgoing = evenly(comm, {in, comm->rank == root ? count : 0, type});
  return exchange(comm, outgoing, only(comm, root, {out, count, type}));
}
int HcclAlltoAll(char* in, uint64_t in_count, int in_type, char* out, uint64_t out_count,
                 int out_type, Communicator* comm) {
  return exchange(comm, evenly(comm, {in, in_count, in_type}), evenly(comm, {out, out_count, out_type}));
}
int HcclAlltoAllV(char* in, uint64_t* in_counts, uint64_t* in_starts, int in_type, char* out,
                  uint64_t* out_counts, uint64_t* out_starts, int out_type, Communicator* comm) {
  return exchange(comm, unevenly(comm, in, in_counts, in_starts, in_type),
                  unevenly(comm, out, out_counts, out_starts, out_type));
}

int HcclSend(char* data, uint64_t count, int type, uint32_t to, Communicator* comm) {
  return enqueue([=] { return send(comm, to, {data, count, type}); });
}
// Within a group, every send goes out before any receive waits.
int HcclRecv(char* data, uint64_t count, int type, uint32_t from, Communicator* comm) {
  auto work = [=] { return receive(comm, from, {data, count, type}); };
  return open_groups ? (held_receives.push_back(work), kOk) : enqueue(work);
}
int HcclGroupStart() { return ++open_groups, kOk; }
int HcclGroupEnd() {
  int status = kOk;
  if (--open_groups) return status;
  for (auto& work : held_receives) status = status ? status : enqueue(work);
  held_receives.clear();
  return status;
}
int HcclBatchSendRecv(SendRecvItem* items, uint32_t count, Communicator* comm) {
  int status = HcclGroupStart();
  for (SendRecvItem* item = items; item < items + count && !status; ++item) {
    status = (item->is_receive ? HcclRecv : HcclSend)(item->data, item->count, item->type, item->peer, comm);
  }
  int ended = HcclGroupEnd();
  return status ? status : ended;
}

}  // extern "C"
}  // namespace ascend
