#include <array>

#include "base/text.hpp"
#include "truetile/block_scaled.hpp"

namespace truetile {
namespace {

struct FormatTraits {
  std::string_view name;
  DType data;
  DType scales;
};

// In the order of Format.
constexpr std::array<FormatTraits, 4> kFormats = {{
    {"mxfp8", DType::float8_e4m3fn, DType::float8_e8m0fnu},
    {"mxfp8_e5m2", DType::float8_e5m2, DType::float8_e8m0fnu},
    {"mxfp4", DType::float4_e2m1fn_x2, DType::float8_e8m0fnu},
    {"nvfp4", DType::float4_e2m1fn_x2, DType::float8_e4m3fn},
}};

constexpr const char* kAccepted = "; 'mxfp8', 'mxfp8_e5m2', 'mxfp4' and 'nvfp4' are accepted";

const FormatTraits& traits_of(Format format) {
  const auto index = static_cast<std::size_t>(format);
  if (index >= kFormats.size()) fail("format is ", index, kAccepted);
  return kFormats[index];
}

}  // namespace

std::string_view name_of(Format format) { return traits_of(format).name; }
DType data_dtype_of(Format format) { return traits_of(format).data; }
DType scales_dtype_of(Format format) { return traits_of(format).scales; }

Format parse_format(std::string_view name) {
  for (std::size_t index = 0; index < kFormats.size(); ++index) {
    if (kFormats[index].name == name) return static_cast<Format>(index);
  }
  fail("format is '", name, "'", kAccepted);
}

Rounding parse_rounding(std::string_view name) {
  if (name == "rceil") return Rounding::rceil;
  if (name == "floor") return Rounding::floor;
  fail("rounding is '", name, "'; 'rceil' and 'floor' are accepted");
}

}  // namespace truetile
