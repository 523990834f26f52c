#include "plan/mla_decode.hpp"

#include <limits>

#include "base/text.hpp"
#include "plan/attention_tiling.hpp"

namespace truetile::plan {

using kernels::Element;

// Measured on an H100. With more loads in flight than memory needs, some multiprocessors take more
// than their part of it, and the others finish late.
constexpr int kStagesForFewRows = 4;
constexpr int kStagesForManyRows = 5;

Traits traits_of(const MlaConfig& config) { return {kSm90, config.cluster_size == 2}; }

KernelSpec spec_of(const MlaConfig& config) {
  const bool half = config.element == Element::float16;
  return {.name = text("sm90_mla_decode_", half ? "fp16" : "bf16",
                       config.fp8                            ? "_e4m3"
                       : config.stages == kStagesForManyRows ? "_many"
                                                             : "_few",
                       config.cluster_size == 2 ? "_2cta" : ""),
          .header = "mla/sm90_decode.cuh",
          .type = text("sm90::MlaDecode<sm90::MlaConfig{Element::", half ? "float16" : "bfloat16",
                       ", ", config.fp8, ", ", config.stages, ", ", config.cluster_size, "}>"),
          .params = "MlaParams",
          .threads = MlaConfig::threads(),
          .shared_bytes = MlaConfig::shared_bytes(),
          .cluster_size = config.cluster_size};
}

std::vector<KernelSpec> mla_kernels() {
  std::vector<KernelSpec> specs;
  for (const Element element : {Element::float16, Element::bfloat16}) {
    for (const bool fp8 : {false, true})
      specs.push_back(spec_of(MlaConfig{element, fp8, kStagesForFewRows}));
    for (const int blocks : {1, 2})
      specs.push_back(spec_of(MlaConfig{element, false, kStagesForManyRows, blocks}));
  }
  return specs;
}

bool loads_in_bands(const MlaProblem& problem) {
  constexpr std::int64_t kStrideLimit = std::int64_t{1} << 39;  // TMA's, in 16-bit elements
  const auto fits = [&](int axis) {
    return problem.k.strides[axis] >= 0 && problem.k.strides[axis] < kStrideLimit;
  };
  return problem.table.pages > 0 && problem.table.page_size % kernels::kFewestTmaRows == 0 &&
         fits(0) && fits(1);
}

Ranking<MlaKernel> rank_mla(const MlaProblem& problem, const Target& target,
                            const Settings& settings) {
  require_16_bits(problem.attention);
  const std::int64_t rows = problem.attention.shape.queries * problem.attention.shape.heads;
  const std::int64_t tiles = kernels::ceil_div<std::int64_t>(rows, kernels::kWarpgroupRows);
  const bool fp8 = problem.k.dtype == DType::float8_e4m3fn;

  Ranking<MlaKernel> ranking;
  const auto add = [&](int stages, int cluster_size, std::string_view reason) {
    const MlaConfig config = {element_of(problem.attention.dtype), fp8, stages, cluster_size};
    ranking.push_back({config, reason, objection(traits_of(config), target, settings)});
  };
  if (fp8) {
    add(kStagesForFewRows, 1, "the kernel for an e4m3 cache");
  } else if (tiles <= 1) {
    add(kStagesForFewRows, 1, "memory bounds so few rows");
    add(kStagesForManyRows, 1, "the schedule for more rows");
  } else {
    const bool can_pair = loads_in_bands(problem);
    const bool forced = settings.two_cta == TwoCta::on;
    const bool pairs = can_pair && (forced || tiles % 2 == 0);
    if (pairs)
      add(kStagesForManyRows, 2,
          forced ? "two_cta is set to 'on'" : "pairs of tiles share their keys");
    add(kStagesForManyRows, 1, "arithmetic bounds so many rows");
    if (can_pair && !pairs) add(kStagesForManyRows, 2, "half of a pair would idle");
    add(kStagesForFewRows, 1, "the schedule for fewer rows");
  }
  const int strips = rows > kernels::kWarpRows ? 2 : 1;
  rank_portable(ranking, sm80::MlaConfig{element_of(problem.attention.dtype), fp8, strips}, target,
                settings);
  return ranking;
}

PagedDivision divide(const MlaProblem& problem, const MlaKernel& kernel, int multiprocessors) {
  const auto tile = std::visit([](const auto& config) { return config.tile(); }, kernel);
  const int blocks = tile.rows == kernels::kWarpRows ? kPortableBlocks : 1;
  return divide_paged(problem, tile, std::numeric_limits<int>::max(), false,
                      blocks * multiprocessors);
}

}  // namespace truetile::plan
