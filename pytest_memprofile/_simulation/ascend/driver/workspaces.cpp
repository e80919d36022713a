// Tensors as operators are given them, and what the catalogue has answered so far.
#include "workspaces.h"

#include <cstring>
#include <memory>

namespace ascend {
namespace {

struct Answered {
  int64_t operators, catalogued, largest_bytes;
} answered;

// By aclDataType.
int element_bytes(int type) {
  constexpr int bytes[] = {4, 2, 1, 4, 1, 0, 2, 2, 4, 8, 8, 8, 1, 0, 0, 0, 8, 16};
  constexpr int kBfloat16 = 27;
  return type < 0 ? 0 : type < int(std::size(bytes)) ? bytes[type] : type == kBfloat16 ? 2 : 1;
}

bool has_workspaces() {
  static bool has = setting("WORKSPACES");
  return has;
}

}  // namespace

int workspaces::answer(const char* function, uint64_t* size, int64_t bytes) {
  // The size is a local of the caller's. Anything else means that the parameters have changed.
  intptr_t above = reinterpret_cast<char*>(size) - static_cast<char*>(__builtin_frame_address(0));
  if (above < 0 || above > kMiB) return refuse(std::string("these parameters of ") + function);
  *size = has_workspaces() ? bytes : 0;
  // torch_npu takes a graph's workspace as that many elements, of two bytes each.
  int64_t taken = strstr(function, "GetMax") ? 2 * *size : *size;
  answered.largest_bytes = std::max(answered.largest_bytes, taken);
  return kOk;
}

void workspaces::note_operator(bool& has_run, bool is_catalogued) {
  if (has_run) return;
  has_run = true;
  ++answered.operators;
  answered.catalogued += is_catalogued && has_workspaces();
}

extern "C" {

Answered* memprofile_answered() { return &answered; }

// Only the next call reads a handle, so there need only be enough for its lists of experts.
Tensor* aclCreateTensor(const int64_t* shape, uint64_t rank, int type, const int64_t* strides,
                        int64_t offset, int, const int64_t*, uint64_t, char* storage) {
  constexpr size_t kKept = 4096;
  thread_local std::unique_ptr<Tensor[]> recent(new Tensor[kKept]);
  thread_local size_t count;
  Tensor& tensor = recent[count++ % kKept];
  tensor.type = type;
  tensor.element_bytes = element_bytes(type);
  tensor.data = storage + offset * tensor.element_bytes;
  tensor.rank = std::min<uint64_t>(rank, std::size(tensor.shape));
  std::copy_n(shape, tensor.rank, tensor.shape);
  tensor.is_row = rank == 2 && shape[0] == 1 && (strides[1] == 1 || shape[1] == 1);
  return &tensor;
}

const Tensor* aclCreateTensorList(const Tensor* const* tensors, uint64_t count) {
  static const Tensor empty{};
  return count && tensors[0] ? tensors[0] : &empty;
}

}  // extern "C"
}  // namespace ascend
