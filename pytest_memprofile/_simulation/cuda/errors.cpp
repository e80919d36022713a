// The last error of each thread, and the texts of errors.

#include <cstdio>

#include "api.h"
#include "machine.h"
#include "stand_in.h"

namespace memprofile {
namespace {

thread_local int last_error = kSuccess;
thread_local char unanswered[256] = "operation not supported";

const char* text_of(int status) {
  switch (status) {
    case kSuccess: return "no error";
    case kInvalidValue: return "invalid argument";
    case kOutOfMemory: return "out of memory";
    case kNotInitialised: return "initialization error";
    case kNoDevice: return "no CUDA-capable device is detected";
    case kInvalidDevice: return "invalid device ordinal";
    case kNotSupported: return unanswered;
    case kIllegalInCapture: return "operation not permitted when stream is capturing";
    default: return "an error that the stand-in CUDA driver does not know";
  }
}

}  // namespace

int report(int status) {
  if (status != kSuccess) last_error = status;
  return status;
}

int no_answer(const char* function) {
  snprintf(unanswered, sizeof unanswered,
           "the stand-in CUDA driver has no answer for %s; avoid that call, or use a real GPU",
           function);
  tell_of_refusal(ledger_path(), unanswered);
  return kNotSupported;
}

SUCCEEDS(cuLogsRegisterCallback)  // this driver keeps no log
SUCCEEDS(cuLogsUnregisterCallback)

API int cudaPeekAtLastError() { return last_error; }

API int cudaGetLastError() {
  int status = last_error;
  last_error = kSuccess;
  return status;
}

API const char* cudaGetErrorString(int status) { return text_of(status); }
API const char* cudaGetErrorName(int status) { return text_of(status); }
API const char* cudnnGetErrorString(int status) { return text_of(status); }
API const char* ncclGetErrorString(int status) { return text_of(status); }
API const char* cublasGetStatusString(int status) { return text_of(status); }

API int cuGetErrorString(int status, const char** text) {
  *text = text_of(status);
  return kSuccess;
}

API int cuGetErrorName(int status, const char** text) { return cuGetErrorString(status, text); }

}  // namespace memprofile
