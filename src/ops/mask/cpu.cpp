#include <algorithm>

#include "cpu/parallel.hpp"
#include "ops/mask/problem.hpp"

namespace truetile::cpu {
namespace {

// `steps` is the work of one piece.
void for_each_piece(int64_t pieces, int64_t steps, auto run) {
  constexpr int64_t kTaskSteps = 1 << 16;
  constexpr double kFlopsPerStep = 32;  // since nothing here is vectorised
  const int64_t per_task = ceil_div(kTaskSteps, std::max<int64_t>(steps, 1));
  run_workers(ceil_div(pieces, per_task),
              kFlopsPerStep * static_cast<double>(pieces) * static_cast<double>(steps),
              [&](TaskQueue& queue) {
                while (const auto task = queue.next()) {
                  const int64_t end = std::min((*task + 1) * per_task, pieces);
                  for (int64_t piece = *task * per_task; piece < end; ++piece) run(piece);
                }
              });
}

void run_pieces(const auto& params, int64_t steps) {
  for_each_piece(params.pieces(), steps, [&](int64_t piece) { params.run(piece); });
}

}  // namespace

void build_mask(const kernels::PackBitsParams& params) { run_pieces(params, kernels::kWordBits); }

void build_mask(const kernels::PackIntervalsParams& params) { run_pieces(params, 2); }

void build_mask(const MaskIndexing& params) {
  const kernels::KeyRunsParams& keys = params.keys;
  for_each_piece(keys.tiles(), int64_t{kernels::kMaskSide} * keys.room, [&](int64_t tile) {
    keys.run(tile, true, [&](int block) {
      kernels::BlockView view;
      for (int row = 0; row < kernels::kMaskSide; ++row) view.join(keys.view(tile, row, block));
      return view;
    });
  });
  run_pieces(params.queries, keys.sizes.query_tiles());
}

}  // namespace truetile::cpu
