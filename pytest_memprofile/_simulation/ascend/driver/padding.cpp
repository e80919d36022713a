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

Row row_of(const Tensor& tensor) {
  return {tensor.data, size_t(tensor.is_row ? tensor.shape[1] * tensor.element_bytes : 0)};
}

}  // namespace

extern "C" {

int aclnnConstantPadNdGetWorkspaceSize(const Tensor* input, void*, void*, const Tensor* output) {
  to_pad = row_of(*input);
  padded = row_of(*output);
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
