// Attention over a paged cache for Hopper. One persistent kernel serves prefill and decode, so a
// mixed batch shares one tile scheduler. Its consumers run attention/sm90_mainloop.cuh on packed
// rows.
//
// Memory bounds a decode, which needs under a third of the tensor cores' time even in a tile of 64
// rows. A prefill is bound as the dense kernel is, and takes about 4% longer on an H100. Its rows
// of Q and O need not be evenly spaced, so they do without tensor maps. Also, the loaders and
// convert warps share their warp schedulers with softmax, so each of their instructions counts.
//
// Roles
// - Warp 0 finds work tiles.
// - Warps 1 and 2 are the KV loaders, one for K and one for V (sm90_kv_loader.cuh).
// - The convert warp is warp 3, or for an e4m3 cache a whole further warpgroup. With e4m3 queries
//   that widens only V, and warp 3 keeps K.
// - The consumers are two warpgroups with 64 packed rows each, which load their own Q. In a decode
//   only the second has rows.
//
// Barriers
// - The scheduler's carry the work tiles, and the K loader's request for the next one.
// - k_landed and v_landed lead from the loaders to the convert warps, and for e4m3 back again.
// - k_pipeline and v_pipeline lead from a loader or the convert warps to the consumers, and back.
//
// The budgets are the dense kernel's, with staging for O where there is room.
#pragma once

#include "attention/mask.cuh"
#include "attention/scores.cuh"
#include "attention/sm90_mainloop.cuh"
#include "core/sm90_pipeline.cuh"
#include "core/sm90_tile.cuh"
#include "paged/epilogue.cuh"
#include "paged/params.hpp"
#include "paged/sm90_kv_loader.cuh"

namespace truetile::kernels::sm90 {

// Stages the warp's rows, and writes each with a bulk copy of its own, since they are not evenly
// spaced. `destination` is that of the thread's row number lane % 4, or null. Rows of `staging` are
// padded against bank conflicts.
template <int kColumns>
TT_DEVICE void store_scattered(const Operand<kColumns>& rows, u32 staging, int row_bytes,
                               void* destination, int columns) {
  const u32 lane = ptx::fresh_lane();
  ptx::wait_for_store_reads<0>();
  __syncwarp();
#pragma unroll
  for (int slice = 0; slice < kColumns / kMmaDepth; ++slice)
    ptx::store_matrices(staging + lane % 16 * row_bytes + lane / 16 * 16 + slice * 32,
                        rows.slices[slice]);
  ptx::fence_async_proxy();
  __syncwarp();
  if (destination != nullptr)
    ptx::bulk_store(destination, staging + fragment_row(lane % 4, lane) * row_bytes,
                    columns * int{sizeof(u16)});
  ptx::commit_stores();
}

// A consumer warpgroup of the paged kernel: the forward mainloop, on packed rows.
template <PagedConfig kPaged, class Shared>
class PagedConsumer {
 public:
  TT_DEVICE PagedConsumer(const PagedParams& params, Shared& shared, int warp)
      : params_(params),
        shared_(shared),
        q_(shared.q[warp / 4]),
        warp_(warp),
        work_tiles_(shared.scheduler),
        mainloop_(shared, warp, params.part_steps) {}

  TT_DEVICE void run() {
    // A work tile that ends in an MMA is wound up under it, and the next one's Q fetched. Before
    // its last step the next work tile may not have been fetched, and a bad page id not have been
    // met.
    bool wound_up = false;
    work_tiles_.for_each([&](const PagedWorkTile& work) {
      if (!wound_up) start_loading_q(work);
      const Range own = steps_seen(work);
      const int steps_after = ptx::uniform(work.steps) - own.end;
      const float key_scale =
          own.empty() ? 1 : score_scale<kPaged.fp8()>(params_, work) * finish_loading_q();
      Softmax softmax(params_.scores.to_log2 * (kConfig.alibi ? 1 : key_scale));
      Output output = {};
      RowEnd ends[kThreadRows];
      const auto end_rows = [&] {
        write_statistics(params_, work, rows_of(work), softmax.finish(output), params_.v.scale,
                         ends);
      };
      wound_up = !own.empty() && steps_after == 0;
      mainloop_.skip(own.begin);
      if (own.empty()) {
        mainloop_.pass_turn();
      } else {
        attend(work, own, key_scale, softmax, output, [&] {
          if (!wound_up) return;
          start_loading_q(work_tiles_.wait(1));
          if constexpr (!kConfig.sums_by_mma()) end_rows();
        });
      }
      if (!wound_up || kConfig.sums_by_mma()) {
        mainloop_.skip(steps_after);
        end_rows();
      }
      auto&& values = output.template first_columns<kValueDim>();
      write(ends, values);
    });
    if constexpr (kStagedBytes > 0) ptx::wait_for_store_reads<0>();
  }

 private:
  static constexpr ForwardConfig kConfig = kPaged.forward;
  static constexpr ForwardConfig kMmaConfig = kPaged.mainloop();
  static constexpr int kKeys = kConfig.block_keys;
  static constexpr int kParts = kConfig.dim_parts;
  static constexpr int kValueDim = kConfig.value_dim;
  static constexpr int kStagedBytes = bytes_of(kConfig.element, kConfig.staging_columns);  // a row
  using Mainloop = ForwardMainloop<kMmaConfig, Shared, false, kPaged.fp8() && kValueDim == 256>;
  using Softmax = typename Mainloop::Softmax;
  using Output = typename Mainloop::Output;
  using Queries = SmemTile<kMmaConfig.key_element(), kWarpgroupRows, kConfig.head_dim>;

  TT_DEVICE int warp_row(const PagedWorkTile& work) const { return work.row + warp_ * kWarpRows; }

  TT_DEVICE PackedRows rows_of(const PagedWorkTile& work) const {
    return {work, warp_row(work), params_.schedule.heads.group};
  }

  TT_DEVICE Range steps_seen(const PagedWorkTile& work) const {
    const Range steps = work.of_warpgroup[warp_ / 4].steps;
    return {ptx::uniform(steps.begin), ptx::uniform(steps.end)};
  }

  // Each warp copies its own rows, which need not be evenly spaced. Those that do not exist are
  // zero.
  TT_DEVICE void start_loading_q(const PagedWorkTile& work) {
    if (!work.exists() || steps_seen(work).empty()) return;
    constexpr u32 kRowLanes = Queries::kRowBytes / 16;
    constexpr int kPacking = 16 / bits_of(Queries::kElement);  // columns in a u16
    const u32 lane = ptx::fresh_lane();
    const int own = lane % kRowLanes * 8 * kPacking;
    const PackedRows rows = rows_of(work);
    const u16* const request = params_.q.data + params_.q.strides.of(work.request) +
                               first_own_column<kParts>() + own / kPacking;
#pragma unroll
    for (int first = 0; first < kWarpRows; first += kWarpThreads / kRowLanes) {
      const int index = first + lane / kRowLanes;
      const PackedRow row = rows[index];
      const u16* const source = request + params_.q.strides.within(row.token, row.head);
      const u32 destination = q_.place(warp_ % 4 * kWarpRows + index, own).address;
#pragma unroll
      for (int panel = 0; panel < q_.kPanels; ++panel) {
        const int skipped = panel * q_.kPanelColumns;
        ptx::copy_chunk(
            destination + panel * q_.kPanelBytes, source + skipped / kPacking,
            row.exists && first_own_column<kParts>() + skipped + own < params_.head_dim);
      }
    }
  }

  // Returns a further factor of the scores.
  TT_DEVICE float finish_loading_q() {
    ptx::wait_for_copies();
    __syncwarp();
    float factor = 1;
    if constexpr (kPaged.widens_keys() && kMmaConfig.element != kConfig.element) {
      factor = bfloat16_to_float16(q_, warp_ % 4 * kWarpRows, [&](float largest) {
        Accumulator<kKeys> both = {};  // the parts of a row must agree on its factor
        both.values[0] = largest / 2;
        shared_.partial_scores.complete(both, warp_, swaps_);
        return kParts == 1 ? largest : fminf(2 * both.values[0], kLargestFloat);
      });
    }
    if (kConfig.held_columns() < kConfig.head_dim) ptx::fence_async_proxy();
    __syncwarp();
    return factor;
  }

  TT_DEVICE void attend(const PagedWorkTile& work, Range steps, float key_scale, Softmax& softmax,
                        Output& output, auto wind_up) {
    const Band& band = work.request.band;
    const BandMask mask(band, work.of_warpgroup[warp_ / 4].tokens, warp_row(work),
                        params_.schedule.heads.group.value);
    const auto modifier = score_modifier_of(params_.scores, key_scale, work, rows_of(work));
    const auto modify = [&](Accumulator<kKeys>& scores, int key) {
      shared_.partial_scores.complete(scores, warp_, swaps_);
      if constexpr (kConfig.alibi) modifier.apply(scores, key);
      if constexpr (kPaged.takes_mask())
        mask_new_tokens(scores, params_, work, warp_row(work), key);
      mask.apply(scores, key, -ptx::infinity());
    };
    mainloop_.attend(
        q_, ptx::uniform(work.top_key) - steps.begin * kKeys, steps.size(), softmax, output, modify,
        NoDropout(), [] {}, wind_up);
  }

  TT_DEVICE void write(const RowEnd (&ends)[kThreadRows], Accumulator<kValueDim>& output) const {
    const int first = first_own_column<kParts>();
    const int columns = params_.results.value_dim - first;
    if constexpr (kStagedBytes == 0)
      return write_rows<kConfig.element>(ends, output, first, columns);
    write_rows<kConfig.element>(ends, output, 0, columns, [&](const Operand<kValueDim>& rounded) {
      const auto of = [&](int i) { return ends[i].exists ? ends[i].destination : nullptr; };
      const int row = ptx::fresh_lane() % 4;
      const u32 staging =
          ptx::shared_address(&shared_memory<Shared>() + 1) + warp_ * kWarpRows * kStagedBytes;
      store_scattered(rounded, staging, kStagedBytes,
                      row == 0   ? of(0)
                      : row == 1 ? of(1)
                                 : nullptr,
                      columns);
    });
  }

  const PagedParams& params_;
  Shared& shared_;
  Queries& q_;
  int warp_;  // counted from the first consumer
  WorkTileReader<PagedTileScheduler> work_tiles_;
  Mainloop mainloop_;
  u32 swaps_ = 0;
};

template <PagedConfig kConfig>
class PagedAttention {
 public:
  static TT_DEVICE void run(const PagedParams& params) {
    Shared& shared = shared_memory<Shared>();
    const auto set_up = [&] {
      if (params.piece_rows >= kFewestTmaRows) {
        ptx::prefetch_map(params.k.map);
        ptx::prefetch_map(params.v.map);
      }
      shared.scheduler.init(2 + kE4m3Keys + kConvertWarps + 4 * kConfig.warpgroups);
      shared.partial_scores.init();
      shared.k_landed.init(kKeyWarps);
      shared.v_landed.init(kConvertWarps);
      shared.k_pipeline.init(kConfig.warpgroups, kKeyWarps);
      shared.v_pipeline.init(kConfig.warpgroups, kConvertWarps);
    };
    const auto produce = [&](int warp) {
      if (warp == 0) schedule_work_tiles<kConfig.tile()>(params, shared.scheduler);
      if (warp == 1) load<true>(params, shared);
      if (warp == 2) load<false>(params, shared);
      const bool by_rows = params.piece_rows < kFewestTmaRows;
      if (kE4m3Keys && warp == 3) convert<true, false>(shared, by_rows);
      if (warp >= (kFp8 ? 4 : 3)) convert<!kE4m3Keys, true>(shared, by_rows);
    };
    write_ones<kConfig.mainloop()>(shared.v);
    run_roles<kConfig>(
        set_up, produce,
        [&](int warp) { PagedConsumer<kConfig, Shared>(params, shared, warp).run(); },
        [&] {
          guess_first_work_tile<kConfig.tile(), kKeys * kForward.dim_parts>(
              params, shared.scheduler, params.k, params.v);
        });
  }

 private:
  static constexpr ForwardConfig kForward = kConfig.forward;
  static constexpr Element kElement = kConfig.mma_element();
  static constexpr bool kFp8 = kConfig.fp8();
  static constexpr int kKeys = kForward.block_keys;
  static constexpr int kStages = kForward.stages;
  static constexpr int kLandingStages = kFp8 ? kConfig.fp8_stages : kStages;
  static constexpr int kConvertWarps = kFp8 ? 4 : 1;
  static constexpr bool kE4m3Keys = kForward.keys == KeyForm::e4m3;
  static constexpr int kKeyWarps = kE4m3Keys ? 1 : kConvertWarps;
  static constexpr Element kKeyElement = kE4m3Keys ? Element::float8_e4m3 : kElement;

  struct NoCodes {};
  struct ValueCodes {
    SmemTile<Element::float8_e4m3, kKeys, kForward.value_dim> v_codes[kLandingStages];
  };
  struct Codes : ValueCodes {
    SmemTile<Element::float8_e4m3, kKeys, kForward.head_dim> k_codes[kLandingStages];
  };

  struct Shared : conditional_t<kE4m3Keys, ValueCodes, conditional_t<kFp8, Codes, NoCodes>> {
    SmemTile<kKeyElement, kWarpgroupRows, kForward.head_dim> q[kConfig.warpgroups];
    SmemTile<kKeyElement, kKeys, kForward.head_dim> k[kStages];
    ValueStage<kConfig.mainloop()> v[kStages];
    RowAddresses<kKeys> row_addresses[2];
    PagedTileScheduler scheduler;
    PartialScores<kForward.dim_parts, kKeys> partial_scores;
    Pipeline<kE4m3Keys ? kStages : kLandingStages> k_landed;
    Pipeline<kLandingStages> v_landed;
    Pipeline<kStages> k_pipeline;
    Pipeline<kStages> v_pipeline;
  };
  static_assert(sizeof(Shared) +
                        bytes_of(kElement, kForward.cta_queries() * kForward.staging_columns) <=
                    kConfig.shared_bytes() &&
                kConfig.shared_bytes() <= kMaxSharedBytes);

  template <bool kOfKeys>
  static TT_DEVICE auto kv_loader(Shared& shared) {
    const auto of = [](auto&... parts) { return kv_loader_of<kConfig.tile()>(parts..., !kOfKeys); };
    if constexpr (kConfig.widens_keys() && kOfKeys)
      return of(shared.k, shared.k_pipeline, shared.k_codes, shared.k_landed);
    else if constexpr (kFp8 && !kOfKeys)
      return of(shared.v, shared.v_pipeline, shared.v_codes, shared.v_landed);
    else if constexpr (kOfKeys)
      return of(shared.k, shared.k_pipeline, shared.k, shared.k_landed);
    else
      return of(shared.v, shared.v_pipeline, shared.v, shared.v_landed);
  }

  template <bool kOfKeys>
  static TT_DEVICE void load(const PagedParams& params, Shared& shared) {
    with_way_of_loading(params, [&]<bool kByRows> {
      auto blocks = kv_loader<kOfKeys>(shared);
      WorkTileReader(shared.scheduler).for_each([&](PagedWorkTile& work) {
        blocks.template load<kByRows>(params, kOfKeys ? params.k : params.v, work,
                                      shared.row_addresses[kOfKeys],
                                      kOfKeys ? &shared.scheduler.wanted : nullptr);
      });
    });
  }

  // In the order in which the consumers need the blocks: V runs one behind K.
  template <bool kOfKeys, bool kOfValues>
  static TT_DEVICE void convert(Shared& shared, bool by_rows) {
    auto keys = kv_loader<true>(shared);
    auto values = kv_loader<false>(shared);
    WorkTileReader(shared.scheduler).for_each([&](const PagedWorkTile& work) {
      const int steps = ptx::uniform(work.steps);
      Range before;
      Range seen = keys.first_seen(work);
#pragma unroll 1
      for (int step = 0; step <= steps; ++step, before = seen, seen = keys.next_seen(seen)) {
        if (kOfKeys && step < steps) keys.template convert_block<kKeyWarps>(seen, by_rows);
        if (kOfValues && step > 0) values.template convert_block<kConvertWarps>(before, by_rows);
      }
    });
  }
};

}  // namespace truetile::kernels::sm90
