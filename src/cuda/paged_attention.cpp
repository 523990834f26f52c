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

using plan::PagedKernel;

// A decode's last piece is loaded whole, so larger ones would waste bandwidth.
constexpr int kMostPieceRows = 64;

kernels::CacheSide mapped_side(const TensorView& cache, const kernels::CacheFactor& scale,
                               int tile_columns, int piece_rows) {
  kernels::CacheSide side = side_of(cache, scale);
  if (piece_rows < kernels::kFewestTmaRows) return side;
  const int size = size_of(cache.dtype);
  const int panel_bytes = kernels::swizzle_bytes(tile_columns * size);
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
  // TMA clips at a page's end, so a request's only page need not be made of whole pieces.
  const kernels::PageTable& table = problem.table;
  const int page_rows = table.most_keys <= table.page_size ? block_keys : table.page_size;
  return mappable ? std::gcd(std::gcd(block_keys, kMostPieceRows), page_rows) : 1;
}

void launch_paged_attention(const Proven<PagedKernel>& attention, const PagedProblem& problem,
                            const AttentionOutputs& outputs, runtime::Stream& stream,
                            const plan::PagedDivision& division) {
  const auto* const tuned = std::get_if<plan::PagedConfig>(&attention.config);
  const plan::ForwardConfig tile = tuned != nullptr ? tuned->forward : plan::ForwardConfig{};
  const int piece_rows = tuned != nullptr ? piece_rows_of(problem, tile.block_keys) : 1;
  const bool biased = tuned != nullptr
                          ? tile.alibi
                          : plan::modifies_scores(problem.attention, problem.k_scale.constant);
  const kernels::QueryRows q = query_rows(problem, problem.q, stream);
  kernels::PagedParams params = {
      schedule_paged(problem, outputs, division, piece_rows, stream),
      mapped_side(problem.k, problem.k_scale, tile.head_dim, piece_rows),
      mapped_side(problem.v, problem.v_scale, tile.value_dim, piece_rows),
      q,
      static_cast<int>(problem.attention.shape.head_dim),
      plan::score_params(problem.attention, biased)};
  launch_paged(attention.kernel, params, division, stream);
}

std::string check_paged(const PagedKernel& config, const runtime::Kernel& kernel,
                        runtime::Stream& stream) {
  const auto try_with = [&](const PagedTrialShape& shape) {
    return try_paged(
        on_gpu(stream), shape,
        [&](const PagedProblem& problem, const AttentionOutputs& outputs, int multiprocessors) {
          launch_paged_attention({config, kernel}, problem, outputs, stream,
                                 plan::divide(problem, config, multiprocessors));
        });
  };
  if (const auto* const tuned = std::get_if<plan::PagedConfig>(&config)) {
    const plan::ForwardConfig& tile = tuned->forward;
    return try_with(
        {dtype_of(tile.element), tuned->fp8(), tile.head_dim, tile.value_dim, tile.alibi});
  }
  const auto& [forward, fp8] = std::get<kernels::sm80::PagedConfig>(config);
  const auto try_scores = [&](bool modified) {
    return try_with({dtype_of(forward.element), fp8, forward.shape.head_dim,
                     forward.shape.value_dim, modified});
  };
  return try_scores(false) + try_scores(true);
}

}  // namespace

void paged_attention(const PagedProblem& problem, const AttentionOutputs& outputs,
                     const Execution& execution, const Preparation& prepare) {
  enqueue(problem.q.device, execution, [&](runtime::Stream& stream) {
    const runtime::Gpu& gpu = stream.gpu();
    const auto ranking = plan::rank_paged(problem, target_of(gpu), execution.settings);
    if (outputs.out.size() == 0) {
      if (prepare) prepare(stream);
      return;
    }
    require_writable("out", outputs.out);
    const auto kernel = first_proven(stream, ranking, check_paged);
    // Whatever may refuse the call comes before `prepare`, which writes.
    const auto division = plan::divide(problem, kernel.config, gpu.multiprocessors());
    launch_paged_attention(kernel, prepare ? prepare(stream) : problem, outputs, stream, division);
  });
}

}  // namespace truetile::cuda
