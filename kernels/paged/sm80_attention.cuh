// Attention over a paged cache from Ampere on. A persistent CTA takes its work tiles from
// tile_scheduler.cuh, and runs attention/sm80_mainloop.cuh on each. Memory bounds a decode, in
// which the warps without rows only copy. A prefill is bound as the dense kernel is.
#pragma once

#include "attention/sm80_mainloop.cuh"
#include "paged/epilogue.cuh"
#include "paged/sm80_kv_loader.cuh"

namespace truetile::kernels::sm80 {

template <PagedConfig kConfig>
class PagedAttention {
 public:
  static TT_DEVICE void run(const PagedParams& params) {
    Shared& shared = shared_memory<Shared>();
    const FastDivmod& group = params.schedule.heads.group;
    shared.description.for_each(params, [&](PagedWorkTile& work) {
      const int steps = ptx::uniform(work.steps);
      const auto key_scale = [&] { return score_scale<kConfig.fp8>(params, work); };
      typename Mainloop::Sums sums(params.scores.to_log2 *
                                   (params.scores.biased || steps == 0 ? 1 : key_scale()));
      if (steps > 0) {
        copy_queries(params, shared, work);
        const auto copy_of = [&](const CacheSide& side, const int& columns) {
          return [&](auto& buffer, int key) {
            copy_paged<typename Mainloop::Copy>(buffer, params, side, columns, work, key);
          };
        };
        const auto modify = [&](auto& scores, int row, int key) {
          score_modifier_of(params.scores, key_scale(), work, {work, row, group})
              .apply(scores, key);
          mask_new_tokens(scores, params, work, row, key);
        };
        Mainloop::attend(
            shared,
            {work.request.band, group, work.row, work.top_key, work.steps, params.part_steps},
            params.scores.biased, sums, copy_of(params.k, params.head_dim),
            copy_of(params.v, params.results.value_dim), modify, [](int) { return NoDropout(); });
      }
      const int warp_row = work.row + Mainloop::first_row_of_warp();
#pragma unroll
      for (int strip = 0; strip < kShape.strips; ++strip) {
        RowEnd ends[kThreadRows];
        write_statistics(params, work, {work, warp_row + strip * kWarpRows, group},
                         sums.softmax[strip].finish(), params.v.scale, ends);
        const int column = Mainloop::first_column_of_warp();
        write_rows<kConfig.forward.element>(ends, sums.output[strip], column,
                                            params.results.value_dim - column);
      }
    });
  }

 private:
  using Mainloop = ForwardMainloop<kConfig.forward, kConfig.fp8>;
  static constexpr Shape kShape = kConfig.forward.shape;

  using Shared = typename Mainloop::template Shared<PagedTileScheduler<kConfig.tile()>>;
  static_assert(sizeof(Shared) == kConfig.forward.shared_bytes() &&
                sizeof(Shared) <= kPortableSharedBytes);

  static TT_DEVICE void copy_queries(const PagedParams& params, Shared& shared,
                                     const PagedWorkTile& work) {
    const u16* const request = params.q.data + params.q.strides.of(work.request);
    TileCopy<kShape.threads()>::start(shared.q, params.head_dim, [&](int row) {
      const auto [token, head, exists] =
          PackedRows(work, work.row + row, params.schedule.heads.group)[0];
      return SourceRow{request + params.q.strides.within(token, head), exists};
    });
  }
};

}  // namespace truetile::kernels::sm80
