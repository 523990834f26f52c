// Building a mask on a GPU, with portable kernels.
#include <algorithm>

#include "ops/mask/problem.hpp"

namespace truetile::gpu {
namespace {

using kernels::kMaskThreads;

constexpr const char* kBuildMask = "mask/build.cuh";

// Every mask needs kFindRuns, whose self-check launches them all.
const AuxiliaryKernel kPackBits({"mask_bits", kBuildMask, "MaskPieces", "PackBitsParams",
                                 kMaskThreads});
const AuxiliaryKernel kPackIntervals({"mask_intervals", kBuildMask, "MaskPieces",
                                      "PackIntervalsParams", kMaskThreads});
const AuxiliaryKernel kFindRuns({"mask_runs", kBuildMask, "FindRuns", "FindRunsParams",
                                 kMaskThreads, check_masks});
const AuxiliaryKernel kArrangeTiles({"mask_tiles", kBuildMask, "MaskPieces", "ArrangeTilesParams",
                                     kMaskThreads});
const AuxiliaryKernel kFillSlots({"mask_slots", kBuildMask, "FillSlots", "FillSlotsParams",
                                  kMaskThreads});

void launch_ctas(const Kernel& kernel, int64_t ctas, const auto& params, Launches& launches) {
  constexpr int64_t kMostCtas = 1 << 30;
  if (ctas > 0) launches.launch(kernel, {std::min(ctas, kMostCtas), Start::after_previous}, params);
}

void launch_pieces(const Kernel& kernel, const auto& params, Launches& launches) {
  launch_ctas(kernel, ceil_div<int64_t>(params.pieces(), kMaskThreads), params, launches);
}

}  // namespace

void build_mask(const kernels::PackBitsParams& params, Launches& launches) {
  launch_pieces(kPackBits, params, launches);
}

void build_mask(const kernels::PackIntervalsParams& params, Launches& launches) {
  launch_pieces(kPackIntervals, params, launches);
}

void build_mask(const kernels::MaskIndexing& params, Launches& launches) {
  for (const bool rows_are_keys : {false, true}) {
    const kernels::FindRunsParams find = {params, rows_are_keys};
    launch_ctas(kFindRuns, find.pieces(), find, launches);
  }
  launch_pieces(kArrangeTiles, kernels::ArrangeTilesParams{params}, launches);
  const kernels::FillSlotsParams fill = {params};
  launch_ctas(kFillSlots, fill.pieces(), fill, launches);
}

void list_masks(KernelList& list) {
  list.add(kPackBits, kPackIntervals, kFindRuns, kArrangeTiles, kFillSlots);
}

}  // namespace truetile::gpu
