#include "cuda/paged_attention.hpp"

#include <numeric>

#include "cuda/attention_launch.hpp"
#include "cuda/enqueue.hpp"
#include "cuda/paged_launch.hpp"
#include "cuda/paged_trial.hpp"
#include "cuda/registry.hpp"
#include "runtime/tensor_map.hpp"

namespace truetile::cuda {
namespace {

using plan::PagedConfig;

// A decode's last piece is loaded whole, so larger ones would waste bandwidth.
constexpr int kMostPieceRows = 64;

kernels::sm90::CacheSide mapped_side(const TensorView& cache, const kernels::CacheFactor& scale,
                                     int tile_columns, int piece_rows) {
  kernels::sm90::CacheSide side = side_of(cache, scale);
  if (piece_rows < kernels::sm90::kFewestTmaRows) return side;
  const int size = size_of(cache.dtype);
  const int panel_bytes = kernels::panel_columns(tile_columns * size / kernels::kElementBytes) *
                          kernels::kElementBytes;
  // A row's panels are asked for far apart in time, and memory is faster with two at once.
  const std::int64_t offsets = reinterpret_cast<std::intptr_t>(side.data) | side.page_bytes |
                               side.slot_bytes | side.head_bytes | side.row_bytes;
  side.map = runtime::tensor_map(cache, false, piece_rows, panel_bytes / size,
                                 {.in_pairs_of_lines = offsets % 256 == 0});
  return side;
}

int piece_rows_of(const PagedProblem& problem, int block_keys) {
  const bool mappable = problem.table.pages > 0 && runtime::tma_can_address(problem.k) &&
                        runtime::tma_can_address(problem.v);
  return mappable ? std::gcd(std::gcd(block_keys, kMostPieceRows), problem.table.page_size) : 1;
}

void launch(const Proven<PagedConfig>& attention, const PagedProblem& problem,
            const AttentionOutputs& outputs, runtime::Stream& stream, int multiprocessors) {
  const plan::ForwardConfig& tile = attention.config.forward;
  const plan::PagedDivision division = plan::divide(problem, attention.config, multiprocessors);
  const int piece_rows = piece_rows_of(problem, tile.block_keys);
  const kernels::sm90::QueryRows q = query_rows(problem, problem.q, stream);
  kernels::sm90::PagedParams params = {
      schedule_paged(problem, outputs, division, piece_rows, stream),
      mapped_side(problem.k, problem.k_scale, tile.head_dim, piece_rows),
      mapped_side(problem.v, problem.v_scale, tile.value_dim, piece_rows),
      q,
      static_cast<int>(problem.attention.shape.head_dim),
      plan::score_params(problem.attention, tile.alibi)};
  launch_paged(attention.kernel, params, division, stream);
}

std::string self_check(const PagedConfig& config, const runtime::Kernel& kernel,
                       runtime::Stream& stream) {
  const plan::ForwardConfig& tile = config.forward;
  return try_paged(
      on_gpu(stream),
      {dtype_of(tile.element), config.fp8(), tile.head_dim, tile.value_dim, tile.alibi},
      [&](const PagedProblem& problem, const AttentionOutputs& outputs, int multiprocessors) {
        launch({config, kernel}, problem, outputs, stream, multiprocessors);
      });
}

}  // namespace

void paged_attention(const PagedProblem& problem, const AttentionOutputs& outputs,
                     const Execution& execution) {
  enqueue(problem.q.device, execution, [&](runtime::Stream& stream) {
    const runtime::Gpu& gpu = stream.gpu();
    const auto ranking = plan::rank_paged(problem, target_of(gpu), execution.settings);
    if (outputs.out.size() == 0) return;
    require_writable("out", outputs.out);
    launch(first_proven(gpu, ranking, self_check), problem, outputs, stream, gpu.multiprocessors());
  });
}

}  // namespace truetile::cuda
