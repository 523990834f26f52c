// The self-check cases of Hopper's GEMM kernels.
#pragma once

#include "ops/gemm/sm90_cost.hpp"

namespace truetile::gpu::sm90 {

inline constexpr float kFp8Tolerance = 5e-3F;

inline std::vector<GemmCase> skinny_cases(Format b) {
  return {{16, 251, 2592, paired(Format::mxfp8, b), b, false, DType::float32, 1, 4},
          {7, 70, 2208, DType::float16, b, true, DType::float32},
          {11, 9, 8352, DType::bfloat16, b, false, DType::bfloat16},
          {3, 33, 416, paired(Format::mxfp4, b), b, true, DType::float16},
          {9, 33, 416, paired(Format::mxfp8_e5m2, b), b, true, DType::float32}};
}

inline std::vector<GemmCase> wide_cases(const GemmConfig& config) {
  const Format b = config.format;
  const int64_t m = config.columns + 13;
  std::vector<GemmCase> cases = {
      {m, 392, 672, DType::bfloat16, b, true, DType::bfloat16},
      {m / 2, 131, 928, DType::float16, b, false, DType::float32, config.splits_k() ? 3 : 1},
      {m, 8, is_fp4(b) ? 96 : 80, DType::float16, b, false, DType::float16}};
  if (has_float_scales(b)) return cases;
  for (const Format a : {Format::mxfp8, Format::mxfp4, Format::mxfp8_e5m2})
    cases.push_back({m / 3, 9, 96, paired(a, b), b, a == Format::mxfp8, DType::float32});
  return cases;
}

inline std::vector<GemmCase> folded_cases() {
  using enum Format;
  std::vector<GemmCase> cases = {{300, 520, 672, mxfp8, mxfp4, true, DType::bfloat16},
                                 {270, 131, 336, mxfp8_e5m2, mxfp8, false, DType::float32},
                                 // Long enough for the GEMM to fold some rows itself.
                                 {20, 300, 1952, mxfp8, mxfp8, true, DType::float16},
                                 {20, 9, 96, mxfp4, mxfp4, false, DType::float32},
                                 // Scales so opposed that folding would lose the result.
                                 {130, 9, 672, mxfp8, mxfp8, false, DType::float32, 1, 8}};
  for (GemmCase& each : cases) each.repacked = each.swizzled;
  cases.back().writes = false;
  return cases;
}

inline std::vector<GemmCase> float_scaled_cases(const GemmConfig& config) {
  using enum Format;
  const bool by_block = config.kernel == Gemm::by_block;
  const int64_t m = by_block ? 300 : config.columns + 13;
  std::vector<GemmCase> cases = {
      {m, 520, 1424, fp8_1x128, fp8_128x128, false, DType::bfloat16},
      {m / 2, 131, 928, fp8_rowwise, fp8_rowwise, false, DType::float32, config.splits_k() ? 3 : 1},
      {m, 264, 80, fp8_128x128, by_block ? fp8_128x128 : fp8_1x128, false, DType::float16}};
  cases.front().bias.reset();
  return cases;
}

inline std::vector<GemmCase> gemm_cases(const GemmConfig& config) {
  std::vector<GemmCase> cases;
  if (config.is_fp8()) {
    cases = config.kernel == Gemm::folded ? folded_cases() : float_scaled_cases(config);
    for (GemmCase& each : cases) each.tolerance = kFp8Tolerance;
  } else {
    cases = config.kernel == Gemm::skinny ? skinny_cases(config.format) : wide_cases(config);
    for (GemmCase& each : cases) each.repacked = config.repacked;
  }
  return cases;
}

}  // namespace truetile::gpu::sm90
