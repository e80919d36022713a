// ATB's operations and contexts. torch_npu only calls their virtual methods, which all succeed.
#include <array>

#include "driver.h"

extern "C" long memprofile_launch_kernel();

namespace {

const auto methods = [] {
  std::array<long (*)(), 32> table;
  table.fill(memprofile_launch_kernel);
  return table;
}();
const void* const object = methods.data();

}  // namespace

extern "C" {
long memprofile_create_atb_context(const void** context) { return *context = &object, ascend::kOk; }
long memprofile_create_atb_operation(const void*, const void** operation) {
  return *operation = &object, ascend::kOk;
}
}
