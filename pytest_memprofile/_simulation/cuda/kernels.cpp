// Loading and launching kernels, none of which runs.

#include <driver_types.h>

#include "api.h"
#include "machine.h"

namespace memprofile {
namespace {

void* placeholder;  // what the handles of modules and kernels point to

int give_handle(void** handle) {
  *handle = &placeholder;
  return kSuccess;
}

}  // namespace

// What nvcc's generated code calls.

API void** __cudaRegisterFatBinary() { return &placeholder; }
API int __cudaGetKernel(void** kernel) { return give_handle(kernel); }
SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaUnregisterFatBinary)
SUCCEEDS(__cudaRegisterFunction)
SUCCEEDS(__cudaRegisterVar)
SUCCEEDS(__cudaRegisterManagedVar)
SUCCEEDS(__cudaInitModule)
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaPopCallConfiguration)
LAUNCHES(__cudaLaunchKernel)

// The runtime.

LAUNCHES(cudaLaunchKernel)
LAUNCHES(cudaLaunchKernelExC)
LAUNCHES(cudaLaunchCooperativeKernel)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cudaMemcpyToSymbol)
SUCCEEDS(cudaProfilerStart)
SUCCEEDS(cudaProfilerStop)

API int cudaFuncGetAttributes(cudaFuncAttributes* attributes) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  // Libraries hold code for a generation's first chip, and CUB refuses any that they do not hold.
  attributes->ptxVersion = attributes->binaryVersion = model().major * 10;
  return kSuccess;
}

API int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) {
  *blocks = 1;
  return kSuccess;
}

// The driver API, for kernels that torch or DeepGEMM compiles as it runs.

API int cuModuleLoadData(void** module) { return give_handle(module); }
API int cuModuleLoadDataEx(void** module) { return give_handle(module); }
API int cuModuleGetFunction(void** kernel) { return give_handle(kernel); }
API int cuLibraryLoadFromFile(void** library) { return give_handle(library); }
API int cuLibraryLoadData(void** library) { return give_handle(library); }
API int cuLibraryEnumerateKernels(void** kernels) { return give_handle(kernels); }
API int cuKernelGetFunction(void** kernel) { return give_handle(kernel); }

API int cuLibraryGetKernelCount(unsigned* count) {
  *count = 1;
  return kSuccess;
}

SUCCEEDS(cuLibraryUnload)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuTensorMapEncodeTiled)  // only a kernel reads the map
LAUNCHES(cuLaunchKernel)
LAUNCHES(cuLaunchKernelEx)

}  // namespace memprofile
