#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <string_view>

namespace truetile {

enum class DType : std::uint8_t {
  float16,
  bfloat16,
  float32,
  int32,
  int64,
  uint8,
  float8_e4m3fn,
  float8_e5m2,
  float8_e8m0fnu,
  float4_e2m1fn_x2,  ///< two values in one element
  boolean,           ///< one byte; all but 0 is true
};

constexpr int size_of(DType dtype) {
  constexpr std::array kSizes = {2, 2, 4, 4, 8, 1, 1, 1, 1, 1, 1};
  return kSizes[static_cast<std::size_t>(dtype)];
}

constexpr std::string_view name_of(DType dtype) {
  constexpr std::array<std::string_view, 11> kNames = {
      "float16", "bfloat16",      "float32",     "int32",          "int64",
      "uint8",   "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn_x2",
      "bool"};
  return kNames[static_cast<std::size_t>(dtype)];
}

struct Device {
  enum class Kind : std::uint8_t { cpu, cuda };

  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::cuda, index}; }

  constexpr bool is_cuda() const { return kind == Kind::cuda; }
  constexpr bool operator==(const Device&) const = default;
};

/// Strided memory that the caller owns. Strides count elements.
struct TensorView {
  static constexpr int kMaxRank = 8;

  void* data = nullptr;
  DType dtype = DType::float32;
  Device device;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};

  static TensorView contiguous(void* data, DType dtype, std::initializer_list<std::int64_t> shape,
                               Device device = Device::cpu());

  /// The number of elements. Throws if it does not fit 64 bits.
  std::int64_t size() const;
};

}  // namespace truetile
