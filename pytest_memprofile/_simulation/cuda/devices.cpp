// Choosing a device, its context, and what it says of itself.

#include <driver_types.h>

#include <cstdio>

#include "api.h"
#include "machine.h"

namespace memprofile {
namespace {

// The limits on a launch are those of compute capability 8.0. torch sizes its grids by them.
cudaDeviceProp properties_of(int device) {
  cudaDeviceProp properties = {};
  snprintf(properties.name, sizeof properties.name, "%s", model().name.c_str());
  properties.uuid.bytes[0] = properties.pciBusID = gpu_of(device);
  properties.totalGlobalMem = model().total_bytes;
  properties.major = model().major;
  properties.minor = model().minor;
  properties.multiProcessorCount = model().multiprocessors;
  properties.warpSize = 32;
  properties.maxThreadsPerBlock = properties.maxThreadsDim[0] = properties.maxThreadsDim[1] = 1024;
  properties.maxThreadsDim[2] = 64;
  properties.maxGridSize[0] = INT32_MAX;
  properties.maxGridSize[1] = properties.maxGridSize[2] = UINT16_MAX;
  properties.maxThreadsPerMultiProcessor = 2048;
  properties.maxBlocksPerMultiProcessor = 32;
  properties.regsPerBlock = properties.regsPerMultiprocessor = 64 << 10;
  properties.sharedMemPerBlock = 48 << 10;
  properties.sharedMemPerBlockOptin = 163 << 10;
  properties.sharedMemPerMultiprocessor = 164 << 10;
  properties.unifiedAddressing = 1;
  return properties;
}

// Numbers that only the driver API's header names.
enum { kVirtualMemory = 102, kFileHandles = 103, kRdmaOfVirtualMemory = 110, kFabricHandles = 128 };

// -1 if there is no answer. The runtime and the driver API number attributes alike.
int attribute_of(const cudaDeviceProp& properties, int attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return properties.major;
    case cudaDevAttrComputeCapabilityMinor: return properties.minor;
    case cudaDevAttrMultiProcessorCount: return properties.multiProcessorCount;
    case cudaDevAttrWarpSize: return properties.warpSize;
    case cudaDevAttrMaxThreadsPerBlock: return properties.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return properties.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return properties.maxBlocksPerMultiProcessor;
    case cudaDevAttrMaxGridDimX: return properties.maxGridSize[0];
    case cudaDevAttrMaxGridDimY: return properties.maxGridSize[1];
    case cudaDevAttrMaxGridDimZ: return properties.maxGridSize[2];
    case cudaDevAttrMaxRegistersPerBlock: return properties.regsPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlock: return properties.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return properties.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return properties.sharedMemPerMultiprocessor;
    case kVirtualMemory: return 1;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate:
    case cudaDevAttrMemoryPoolsSupported:
    case kFileHandles:
    case kRdmaOfVirtualMemory:
    case kFabricHandles: return 0;
    default: return -1;
  }
}

// A context's handle is its device's number plus one, so that none is null.
intptr_t context_of(int device) { return device + 1; }

}  // namespace

API int cudaGetDeviceCount(int* count) {
  *count = device_count();
  return report(check_device(0));
}

API int cudaGetDevice(int* device) {
  *device = current_device();
  return report(check_device(*device));
}

API int cudaSetDevice(int device) {
  if (int status = make_context(device)) return report(status);
  current_device() = device;
  return kSuccess;
}

API int cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (int status = check_device(device)) return report(status);
  *properties = properties_of(device);
  return kSuccess;
}

API int cudaGetDeviceProperties_v2(cudaDeviceProp* properties, int device) {
  return cudaGetDeviceProperties(properties, device);
}

API int cudaDeviceGetAttribute(int* value, int attribute, int device) {
  if (int status = check_device(device)) return report(status);
  *value = attribute_of(properties_of(device), attribute);
  if (*value >= 0) return kSuccess;
  return no_answer(("cudaDeviceGetAttribute of attribute " + std::to_string(attribute)).c_str());
}

API int cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  *can = device != peer;
  return kSuccess;
}

SUCCEEDS(cudaDeviceEnablePeerAccess)

API int cuInit(unsigned) { return check_device(0); }

API int cuDeviceGetCount(int* count) { return cudaGetDeviceCount(count); }

API int cuDeviceGet(int* device, int ordinal) { return check_device(*device = ordinal); }

API int cuDeviceGetAttribute(int* value, int attribute, int device) {
  return cudaDeviceGetAttribute(value, attribute, device);
}

API int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  *active = has_context(device);
  return check_device(device);
}

API int cuDevicePrimaryCtxRetain(intptr_t* context, int device) {
  *context = context_of(device);
  return make_context(device);
}

API int cuCtxGetCurrent(intptr_t* context) {
  *context = has_context(current_device()) ? context_of(current_device()) : 0;
  return kSuccess;
}

API int cuCtxSetCurrent(intptr_t context) {
  return context ? cudaSetDevice(context - context_of(0)) : kSuccess;
}

API int cuCtxGetDevice(int* device) { return cudaGetDevice(device); }

}  // namespace memprofile
