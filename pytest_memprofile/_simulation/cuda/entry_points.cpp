// The driver's version, and its functions by name.

#include <dlfcn.h>

#include "api.h"

namespace memprofile {

// CUDA_VERSION is that of the headers, which are the ones that torch was built with.
API int cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return kSuccess;
}

API int cudaDriverGetVersion(int* version) { return cuDriverGetVersion(version); }
API int cudaRuntimeGetVersion(int* version) { return cuDriverGetVersion(version); }
API int nvmlSystemGetCudaDriverVersion_v2(int* version) { return cuDriverGetVersion(version); }

API int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long,
                            int* not_found) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, name);
  if (not_found) *not_found = *function == nullptr;
  return kSuccess;
}

API int cudaGetDriverEntryPointByVersion(const char* name, void** function, int version,
                                         unsigned long long flags, int* not_found) {
  return cuGetProcAddress_v2(name, function, version, flags, not_found);
}

API int cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags,
                                int* not_found) {
  return cuGetProcAddress_v2(name, function, CUDA_VERSION, flags, not_found);
}

}  // namespace memprofile
