// The one kernel that runs here. `all_gather` pads its input without going through torch's
// dispatcher, so values.py cannot supply that result.
#include "driver.h"

extern "C" long memprofile_launch_kernel();
extern "C" int aclrtMemcpy(void* to, size_t room, const void* from, size_t bytes, int kind);

namespace ascend {
namespace {

struct Row {
  char* data;
  size_t bytes;  // 0 unless the tensor is one contiguous row
};

thread_local Row to_pad, padded;

// By aclDataType.
size_t element_bytes(int type) {
  constexpr size_t bytes[] = {4, 2, 1, 4, 1, 0, 2, 2, 4, 8, 8, 8, 1, 0, 0, 0, 8, 16};
  constexpr int kBfloat16 = 27;
  return type < 0 ? 0 : type < int(std::size(bytes)) ? bytes[type] : type == kBfloat16 ? 2 : 1;
}

}  // namespace

extern "C" {

// Only the next call reads a handle, so the last few are enough.
Row* aclCreateTensor(const int64_t* shape, uint64_t rank, int type, const int64_t* strides,
                     int64_t offset, int, const int64_t*, uint64_t, char* storage) {
  thread_local Row recent[8];
  thread_local size_t count;
  size_t size = element_bytes(type);
  bool is_row = rank == 2 && shape[0] == 1 && (strides[1] == 1 || shape[1] == 1);
  return &(recent[count++ % std::size(recent)] = {storage + offset * size, is_row ? shape[1] * size : 0});
}

int aclnnConstantPadNdGetWorkspaceSize(const Row* input, void*, void*, const Row* output) {
  to_pad = *input;
  padded = *output;
  return kOk;
}

int aclnnConstantPadNd() {
  if (to_pad.bytes && to_pad.bytes <= padded.bytes) {
    enqueue([from = to_pad, to = padded] { return aclrtMemcpy(to.data, to.bytes, from.data, from.bytes, 0); });
  }
  return memprofile_launch_kernel();
}

}  // extern "C"
}  // namespace ascend
