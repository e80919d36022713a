// NVIDIA's types need these macros. Their real header comes with nvcc, which torch does not bring.
#pragma once

#define __host__
#define __device__
#define __device_builtin__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)
#define CUDARTAPI
#define CUDART_CB
