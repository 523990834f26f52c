// Building a mask on a GPU, with portable kernels.
#include <algorithm>

#include "ops/mask/problem.hpp"

namespace truetile::gpu {
namespace {

using kernels::kMaskThreads;

constexpr const char* kBuildMask = "mask/build.cuh";

// Every mask needs kKeyRuns, whose self-check launches all four.
const AuxiliaryKernel kPackBits({"mask_bits", kBuildMask, "MaskPieces", "PackBitsParams",
                                 kMaskThreads});
const AuxiliaryKernel kPackIntervals({"mask_intervals", kBuildMask, "MaskPieces",
                                      "PackIntervalsParams", kMaskThreads});
const AuxiliaryKernel kKeyRuns({"mask_key_runs", kBuildMask, "KeyRuns", "KeyRunsParams",
                                kMaskThreads, check_masks});
const AuxiliaryKernel kQueryRuns({"mask_query_runs", kBuildMask, "MaskPieces", "QueryRunsParams",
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

void build_mask(const MaskIndexing& params, Launches& launches) {
  launch_ctas(kKeyRuns, params.keys.tiles(), params.keys, launches);
  launch_pieces(kQueryRuns, params.queries, launches);
}

void list_masks(KernelList& list) { list.add(kPackBits, kPackIntervals, kKeyRuns, kQueryRuns); }

}  // namespace truetile::gpu
