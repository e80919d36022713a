// cuBLAS's handles and settings. build.py generates its products, which do nothing.

#include "api.h"
#include "machine.h"

namespace memprofile {

struct Blas {
  int math_mode = 0;
  int pointer_mode = 0;
};

API int cublasCreate_v2(Blas** handle) {
  *handle = new Blas;
  return make_context(current_device());
}

API int cublasDestroy_v2(Blas* handle) {
  delete handle;
  return kSuccess;
}

API int cublasSetMathMode(Blas* handle, int mode) {
  handle->math_mode = mode;
  return kSuccess;
}

API int cublasGetMathMode(Blas* handle, int* mode) {
  *mode = handle->math_mode;
  return kSuccess;
}

API int cublasSetPointerMode_v2(Blas* handle, int mode) {
  handle->pointer_mode = mode;
  return kSuccess;
}

API int cublasGetPointerMode_v2(Blas* handle, int* mode) {
  *mode = handle->pointer_mode;
  return kSuccess;
}

SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasSetSmCountTarget)

// cuBLASLt's descriptors need no device, so the real library keeps them.

API int cublasLtCreate(Blas** handle) { return cublasCreate_v2(handle); }
API int cublasLtDestroy(Blas* handle) { return cublasDestroy_v2(handle); }

struct Heuristic {  // cublasLtMatmulHeuristicResult_t
  uint64_t algorithm[8];
  size_t workspace_bytes;
  int status;
  float waves;
  int reserved[4];
};

API int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int,
                                       Heuristic* results, int* count) {
  results[0] = {};
  *count = 1;
  return kSuccess;
}

LAUNCHES(cublasLtMatmul)

}  // namespace memprofile
