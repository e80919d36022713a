// What every exported function needs: a way to be seen, and a way to fail.
#pragma once

#define API extern "C" __attribute__((visibility("default")))

// For a function with no result but its status. C lets the caller pass arguments all the same.
#define SUCCEEDS(name) \
  API int name() { return 0; }

#define LAUNCHES(name) \
  API int name() { return memprofile::count_launch(); }

namespace memprofile {

// The runtime and the driver API give these the same numbers.
enum Status {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialised = 3,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kNotSupported = 801,
  kIllegalInCapture = 900,
};

// Keeps a failure for cudaGetLastError, and returns the status.
int report(int status);

// A graph's size in the driver goes by the kernels in it.
int count_launch();

// Fails, and names the function to the gate and in the error's text.
int no_answer(const char* function);

}  // namespace memprofile
