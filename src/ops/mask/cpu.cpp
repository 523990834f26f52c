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

void build_mask(const kernels::MaskIndexing& params) {
  using kernels::kMaskThreads;
  for (const bool rows_are_keys : {false, true}) {
    const kernels::FindRunsParams find = {params, rows_are_keys};
    for_each_piece(find.pieces(), int64_t{kMaskThreads} * find.index().room, [&](int64_t piece) {
      find.run(piece, true, [](auto view_of) {
        kernels::BlockView view;
        for (int thread = 0; thread < kMaskThreads; ++thread) view.join(view_of(thread));
        return view;
      });
    });
  }
  run_pieces(kernels::ArrangeTilesParams{params}, kernels::ArrangeTilesParams::kSorted);
  const kernels::FillSlotsParams fill = {params};
  for_each_piece(fill.pieces(), kernels::kSlotWords, [&](int64_t piece) {
    kernels::FillSlotsParams::Bits bits;
    fill.run(piece, bits, [](auto work) {
      for (int thread = 0; thread < kMaskThreads; ++thread) work(thread);
    });
  });
}

}  // namespace truetile::cpu
