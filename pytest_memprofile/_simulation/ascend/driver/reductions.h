// HCCL's data types, and the arithmetic of its reductions.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace ascend {

enum DataType {
  kInt8, kInt16, kInt32, kFloat16, kFloat32, kInt64, kUint64, kUint8, kUint16, kUint32, kFloat64,
  kBfloat16, kInt128,  // the rest are 8-bit floats
};
enum Operation { kSum, kProduct, kMax, kMin };

inline size_t element_bytes(int type) {
  constexpr size_t bytes[] = {1, 2, 4, 2, 4, 8, 8, 1, 2, 4, 8, 2, 16};
  return type <= kInt128 ? bytes[type] : 1;
}

inline bool is_float(int type) {
  return type == kFloat16 || type == kFloat32 || type == kFloat64 || type == kBfloat16 || type > kInt128;
}

// A 16-bit float with this many bits of mantissa. Older compilers have no such types.
template <int kMantissa>
struct Half {
  static constexpr int kTop = (1 << (15 - kMantissa)) - 1, kBias = kTop / 2, kOne = 1 << kMantissa;
  uint16_t bits;

  explicit Half(float value) : bits(std::signbit(value) << 15) {
    if (std::isnan(value)) {
      bits = 0x7fff;
    } else if (std::isinf(value)) {
      bits |= kTop << kMantissa;
    } else if (value != 0) {
      int exponent = std::max(std::ilogb(value), 1 - kBias);
      int steps = std::nearbyint(std::ldexp(std::fabs(value), kMantissa - exponent));
      bits |= std::min(((exponent + kBias - 1) << kMantissa) + steps, kTop << kMantissa);
    }
  }

  explicit operator float() const {
    int exponent = (bits & 0x7fff) >> kMantissa, steps = bits % kOne;
    float size = exponent == kTop ? (steps ? NAN : INFINITY)
                                  : std::ldexp(float(steps + (exponent ? kOne : 0)),
                                               std::max(exponent, 1) - kBias - kMantissa);
    return bits >> 15 ? -size : size;
  }
};

template <typename Stored, typename Wide = Stored>
bool combine_as(const char* all, uint32_t ranks, char* out, uint64_t count, int operation) {
  auto values = reinterpret_cast<const Stored*>(all);
  for (uint64_t i = 0; i < count; ++i) {
    Wide total = Wide(values[i]);
    for (uint32_t rank = 1; rank < ranks; ++rank) {
      Wide next = Wide(values[rank * count + i]);
      total = operation == kSum       ? total + next
              : operation == kProduct ? total * next
              : operation == kMax     ? std::max(total, next)
                                      : std::min(total, next);
    }
    reinterpret_cast<Stored*>(out)[i] = Stored(total);
  }
  return true;
}

// `all` has each rank's `count` elements in turn. False if the type has no arithmetic here.
inline bool combine(const char* all, uint32_t ranks, char* out, uint64_t count, int type, int operation) {
  switch (type) {
    case kInt8: return combine_as<int8_t>(all, ranks, out, count, operation);
    case kUint8: return combine_as<uint8_t>(all, ranks, out, count, operation);
    case kInt16: return combine_as<int16_t>(all, ranks, out, count, operation);
    case kInt32: return combine_as<int32_t>(all, ranks, out, count, operation);
    case kInt64: return combine_as<int64_t>(all, ranks, out, count, operation);
    case kFloat16: return combine_as<Half<10>, float>(all, ranks, out, count, operation);
    case kBfloat16: return combine_as<Half<7>, float>(all, ranks, out, count, operation);
    case kFloat32: return combine_as<float>(all, ranks, out, count, operation);
    case kFloat64: return combine_as<double>(all, ranks, out, count, operation);
    default: return false;
  }
}

}  // namespace ascend
