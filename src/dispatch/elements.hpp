// The host's dtypes as the kernels' elements.
#pragma once

#include <array>

#include "core/types.hpp"
#include "truetile/tensor.hpp"

namespace truetile {

inline constexpr std::array kHalves = {kernels::Element::float16, kernels::Element::bfloat16};

inline kernels::Element element_of(DType dtype) {
  if (dtype == DType::float32) return kernels::Element::float32;
  if (dtype == DType::float8_e4m3fn) return kernels::Element::float8_e4m3;
  return dtype == DType::float16 ? kernels::Element::float16 : kernels::Element::bfloat16;
}

inline DType dtype_of(kernels::Element element) {
  if (element == kernels::Element::float32) return DType::float32;
  return element == kernels::Element::float16 ? DType::float16 : DType::bfloat16;
}

// As in a kernel's name.
inline const char* short_name(kernels::Element element) {
  return element == kernels::Element::float16 ? "fp16" : "bf16";
}

}  // namespace truetile
