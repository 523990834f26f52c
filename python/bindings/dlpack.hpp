// The part of DLPack's C ABI, major version 1, that the bindings read.
#pragma once

#include <cstdint>

namespace truetile::python::dlpack {

inline constexpr int kCpu = 1;
inline constexpr int kCuda = 2;
inline constexpr int kPinnedCpu = 3;
inline constexpr int kInt = 0;
inline constexpr int kUint = 1;
inline constexpr int kFloat = 2;
inline constexpr int kBfloat = 4;
inline constexpr int kE4m3 = 10;
inline constexpr int kE5m2 = 12;
inline constexpr int kE8m0 = 14;
inline constexpr int kE2m1 = 17;

struct Tensor {
  void* data;
  std::int32_t device_type;
  std::int32_t device_index;
  std::int32_t rank;
  std::uint8_t type_code;
  std::uint8_t type_bits;
  std::uint16_t type_lanes;
  const std::int64_t* shape;
  const std::int64_t* strides;  // null if contiguous
  std::uint64_t byte_offset;
};

// What a tensor type's `__dlpack_c_exchange_api__` capsule points to. Functions return 0, or set a
// Python error.
struct ExchangeApi {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const ExchangeApi* older;
  void* allocate;
  void* export_owned;
  void* import_owned;
  int (*borrow)(void* object, Tensor* tensor);  // may be null
  int (*current_stream)(std::int32_t device_type, std::int32_t device_index, void** stream);
};

}  // namespace truetile::python::dlpack
