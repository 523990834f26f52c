// Multi-head latent attention over a paged cache for Hopper, with 64 rows of (query, head) a CTA. A
// key has 576 columns, and its first 512 are its value. The work tiles, KV loader, partial results
// and merge are those of paged attention.
//
// Memory is the bottleneck up to 64 rows a request, and arithmetic above that or with an e4m3
// cache. O alone takes half of the register file, so the mainloop is split by role: one warpgroup
// computes S = Q K^T and P for blocks of 32 keys, and two others compute O += P V. P V waits until
// the next Q K^T is issued, and so runs under the next softmax. Without that the kernel is 8%
// slower on an H100.
//
// Roles
// - Warp 0 finds work tiles.
// - Warp 1 is the KV loader. In a cluster it loads half of each block for both CTAs.
// - The convert warps load Q, and zero the keys past a request's end or widen an e4m3 cache. They
//   are warp 2, and for e4m3 warp 3 as well.
// - The scorer is one warpgroup, which holds most of Q in registers.
// - The outputs are two warpgroups, with 256 columns of O each.
//
// A sparse call has another KV loader. All four of the first warps gather its keys (gather.cuh),
// and warp 0 finds work tiles in between. 16-bit keys go straight to the stages. FP8 keys are
// widened by the outputs, three blocks ahead of their P V (sm90_landing.cuh). Instruction issue
// then bounds the call.
//
// The barriers of a stage, in order
// - landed leads from the loader to the convert warps, for the blocks that need them.
// - pipeline.full leads to the scorer.
// - p_ready tells the outputs that they can rescale.
// - qk_issued tells them that they can start P V.
// - pipeline.empty leads back to whoever writes the stages, in both CTAs of a cluster.
//
// Budgets
// - Two thirds of Q take 96 of the scorer's 144 registers, and O takes 128 of an output thread's
//   160. No operand of a wgmma can lie in the first 24, so neither has more to give.
// - Shared memory has 24 KiB for the rest of Q, and 144 to 198 for stages. P overwrites its block's
//   rotary columns, which leaves room for five stages, so loads never wait for the MMAs.
//
// Choices, measured on an H100
// - Q arrives through the stages, so the next work tile's is fetched under this one's last blocks.
// - A stage keeps every eight keys together. One TMA copy fetches them whole, so pages of 8 are as
//   fast as pages of 64.
// - Up to 64 rows there are four stages and no cluster. With a fifth, some SMs take more than their
//   part of the memory bandwidth, and small batches are 3% slower.
// - Above 64 rows there are five stages, and two CTAs share their keys by multicast, which gains
//   2%.
// - An e4m3 cache is widened into the stages. The MMAs are then those of the 16-bit kernel, so it
//   serves any number of heads.
#pragma once

#include "attention/mask.cuh"
#include "core/sm90_pipeline.cuh"
#include "mla/sm90_landing.cuh"
#include "paged/epilogue.cuh"
#include "paged/sm90_kv_loader.cuh"

namespace truetile::kernels::sm90 {

// A block of keys, whose first 512 columns are its values. Once it is scored, each key's column of
// P, for the 64 rows, takes the place of its other 64 columns. Before a work tile's blocks, two
// stages hold its queries.
template <MlaConfig kConfig>
using MlaStage = SmemTile<kConfig.mma_element(), kMlaKeys, kMlaKeyColumns, true>;

inline constexpr int kQueryStages = kWarpgroupRows / kMlaKeys;
inline constexpr int kOutputWarpgroups = 2;

template <MlaConfig kConfig>
struct MlaShared {
  static constexpr int kStages = kConfig.stages;
  static constexpr bool kWidensPages = kConfig.fp8 && !kConfig.sparse;
  static constexpr int kConvertWarps = kConfig.sparse ? kGatherWarps : kConfig.fp8 ? 2 : 1;
  static constexpr bool kWidensLists = kConfig.fp8 && kConfig.sparse;
  static constexpr int kLandingStages = kWidensPages ? 3 : kStages;
  using Codes = SmemTile<Element::float8_e4m3, kMlaKeys, kMlaKeyColumns, true>;
  using State = PipelineState<kStages, kConfig.cluster_size>;

  MlaStage<kConfig> stages[kStages];
  SmemTile<kConfig.mma_element(), kWarpgroupRows, kConfig.key_columns - kHeldQueryColumns>
      rest_of_q;
  conditional_t<kWidensPages, Codes[kLandingStages], u8> codes;
  conditional_t<kWidensLists, KeyLanding<MlaStage<kConfig>>, NoLanding> landing;
  u32 listed[kStages];
  RowMaxima maxima[kConfig.sparse ? kWarpgroupThreads : 1];
  float2 corrections[kStages][kWarpgroupRows / kThreadRows];
  RowEnd ends[kWarpgroupRows];
  RowAddresses<kMlaKeys> row_addresses;
  PagedTileScheduler scheduler;
  WorkTileFinder<kConfig.tile()> finder;  // of a warp that also gathers
  Pipeline<kLandingStages> landed;
  Pipeline<kStages, kConfig.cluster_size> pipeline;
  ptx::Mbarrier p_ready[kStages];
  ptx::Mbarrier qk_issued[kStages];
  Pipeline<1> ends_pipeline;

  TT_DEVICE void init(const MlaParams& params) {
    scheduler.init(!kConfig.sparse + kConvertWarps + 4 * kConfig.warpgroups);
    landing.init(params.latent);
    landed.init(kConvertWarps);
    pipeline.init(kOutputWarpgroups, kWidensLists ? 4 * kOutputWarpgroups : kConvertWarps);
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      p_ready[stage].init(4);
      qk_issued[stage].init(1);
    }
    ends_pipeline.init(4 * kOutputWarpgroups, 4);
  }

  TT_DEVICE auto kv_loader() {
    if constexpr (kWidensPages)
      return kv_loader_of<kConfig.tile()>(stages, pipeline, codes, landed, true);
    else
      return kv_loader_of<kConfig.tile()>(stages, pipeline, stages, landed, true);
  }

  // The CTA's first row of a work tile.
  static TT_DEVICE int first_row(const PagedWorkTile& work) {
    return work.row + (kConfig.cluster_size > 1 ? ptx::cluster_rank() * kWarpgroupRows : 0);
  }
};

// The warpgroup of the MLA kernel that holds Q, and turns blocks of keys into P.
template <MlaConfig kConfig>
class MlaScorer {
 public:
  TT_DEVICE MlaScorer(const MlaParams& params, MlaShared<kConfig>& shared, int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        stages_(shared.pipeline),
        ends_(shared.ends_pipeline) {}

  TT_DEVICE void run() {
    WorkTileReader(shared_.scheduler).for_each([&](const PagedWorkTile& work) {
      OnlineSoftmax<kElement> softmax(1);
      if (ptx::uniform(work.steps) > 0) softmax = score(work);
      end_rows(work, softmax.finish());
    });
  }

 private:
  using Queries = Operand<kHeldQueryColumns>;
  static constexpr Element kElement = kConfig.mma_element();
  static constexpr int kSlices = kConfig.key_columns / kMmaDepth;
  static constexpr int kHeldSlices = kHeldQueryColumns / kMmaDepth;

  // Where the thread writes for the first stage.
  struct Places {
    u32 probs;
    u32 corrections;
  };

  TT_DEVICE int warp_row(const PagedWorkTile& work) const {
    return shared_.first_row(work) + warp_ * kWarpRows;
  }

  TT_DEVICE RowMaxima& maxima() const {
    return shared_.maxima[ptx::fresh_thread() % kWarpgroupThreads];
  }

  // Returns a further factor of the scores.
  TT_DEVICE float take_queries(Queries& q) {
    const int lane = ptx::fresh_lane();
    int stages[kQueryStages];
#pragma unroll
    for (int& stage : stages) {
      stages_.wait_until_full();
      stage = stages_.stage();
      stages_.advance();
    }
    MlaStage<kConfig>& tile = shared_.stages[warp_ < 2 ? stages[0] : stages[1]];
    const int row = warp_ % 2 * kWarpRows;
    float factor = 1;
    if constexpr (kElement != kConfig.element)
      factor = bfloat16_to_float16(tile, row, [](float largest) { return largest; });
    const auto start = tile.place(row + lane % 16, lane / 16 * 8);
    Operand<kConfig.key_columns - kHeldQueryColumns> rest;
#pragma unroll
    for (int slice = kHeldSlices; slice < kSlices; ++slice)
      ptx::load_matrices(rest.slices[slice - kHeldSlices], start.further(slice * kMmaDepth));
    shared_.rest_of_q.write(rest, warp_ * kWarpRows);
#pragma unroll
    for (int slice = 0; slice < kHeldSlices; ++slice)
      ptx::load_matrices(q.slices[slice], start.further(slice * kMmaDepth));
    ptx::fence_async_proxy();
    __syncwarp();
#pragma unroll
    for (const int stage : stages) {
      shared_.p_ready[stage].arrive(lane == 0);
      signal_qk_issued(stage);
    }
    return factor;
  }

  TT_DEVICE OnlineSoftmax<kElement> score(const PagedWorkTile& work) {
    Queries q;
    const float scale = params_.scale * value_of(params_.cache.scale, 0, 0) * take_queries(q);
    OnlineSoftmax<kElement> softmax(params_.scales_first ? kLog2E : scale * kLog2E);
    const Band& band = work.request.band;
    int key = ptx::uniform(work.top_key);
    const int last_key = key - (ptx::uniform(work.steps) - 1) * kMlaKeys;
    // The blocks above this key need more than softmax.
    const int plain_key = params_.scales_first ? -1 : ptx::uniform(band.keys_of(0).end) - kMlaKeys;
    // One branch then serves all that a list's block may need, since each costs 40 cycles.
    const u32 plain_keys =
        ptx::uniform(params_.scales_first || params_.maxima != nullptr ? 0 : ~0U);
    const Places places = find_places();

    SoftmaxCarry<kElement> carry;
    int stage = -1;
    const auto wait_for_keys = [&] {
      stages_.wait_until_full();
      // On behalf of the warps that gather or widen, where it would wait for all their writes.
      if constexpr (kConfig.sparse) ptx::fence_async_proxy();
    };
    if constexpr (kConfig.sparse) maxima().clear();
    wait_for_keys();
    const auto score_block = [&] {
      Accumulator<kMlaKeys> scores;
      const u32 listed = kConfig.sparse ? shared_.listed[stages_.stage()] : 0;
      start_scores(scores, q, shared_.stages[stages_.stage()]);
      signal_qk_issued(stage);
      stage = stages_.stage();
      stages_.advance();
      // Under the MMA, since even a barrier that is ready takes over 100 cycles to say so.
      if (key != last_key) wait_for_keys();
      wait_mma<0>(scores);
      if (kConfig.sparse && (listed & plain_keys) != ~0U) [[unlikely]] {
        if (params_.scales_first) scores.scale_rows({params_.scale, params_.scale});
        mask_unlisted(scores, listed);
        if (params_.maxima != nullptr) maxima().add(scores);
      }
      if (!kConfig.sparse && key > plain_key) [[unlikely]] {
        if (params_.scales_first) scores.scale_rows({scale, scale});
        BandMask(band, {0, band.queries}, warp_row(work), params_.schedule.heads.group.value)
            .apply(scores, key, -ptx::infinity());
      }
      softmax.absorb(scores, carry);
      hand_over(scores, softmax.corrections(), places, stage);
    };
    in_parts(
        ptx::uniform(work.steps), part_blocks<kMlaKeys>(params_.part_steps),
        [&](int count) {
#pragma unroll 1
          for (const int end = key - count * kMlaKeys; key != end; key -= kMlaKeys) score_block();
        },
        [&](bool first, bool last) {
          const float2 factors = softmax.end_part(carry, first, last);
          send({{.factor = factors.x}, {.factor = factors.y}});
        });
    signal_qk_issued(stage);
    if (kConfig.sparse && params_.maxima != nullptr)
      maxima().raise(params_, work, {work, warp_row(work), params_.schedule.heads.group});
    return softmax;
  }

  TT_DEVICE void start_scores(Accumulator<kMlaKeys>& scores, const Queries& q,
                              const MlaStage<kConfig>& block) const {
    const auto multiply = [&](const auto& queries, int column) {
      ptx::Wgmma<kMlaKeys, kElement>::template run<ptx::Major::k>(
          scores.values, queries, descriptor_of(block) + block.offset(0, column), column > 0);
    };
    const auto& rest = shared_.rest_of_q;
    ptx::wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < kHeldSlices; ++slice) multiply(q.slices[slice], slice * kMmaDepth);
#pragma unroll
    for (int column = kHeldQueryColumns; column < kConfig.key_columns; column += kMmaDepth)
      multiply(descriptor_of(rest) + rest.offset(0, column - kHeldQueryColumns), column);
    ptx::wgmma_commit();
  }

  TT_DEVICE Places find_places() const {
    const u32 lane = ptx::fresh_lane();
    const u32 key = lane / 16 * 8 + lane % 8;
    Places places = {shared_.stages[0].place(key, warp_ * kWarpRows + lane / 8 % 2 * 8).address,
                     ptx::shared_address(&shared_.corrections[0][warp_ * 8 + lane / 4])};
    ptx::pin(places.corrections);
    return places;
  }

  TT_DEVICE void hand_over(const Accumulator<kMlaKeys>& probs, float2 corrections, Places places,
                           int stage) const {
    Operand<kMlaKeys> rounded;
    probs.template round_into<kElement>(rounded);
    ptx::store_pair(places.corrections + stage * sizeof(shared_.corrections[0]), corrections.x,
                    corrections.y);
    sync_warpgroup(0);  // all four warps have read the columns that P replaces
#pragma unroll
    for (int key = 0; key < kMlaKeys; key += kMmaDepth) {
      ptx::store_matrices_transposed(places.probs + stage * MlaStage<kConfig>::kBytes +
                                         MlaStage<kConfig>::offset(key, kLatentColumns),
                                     rounded.slices[key / kMmaDepth]);
    }
    __syncwarp();
    shared_.p_ready[stage].arrive(ptx::lane() == 0);
  }

  // A negative stage is none.
  TT_DEVICE void signal_qk_issued(int stage) const {
    shared_.qk_issued[max(stage, 0)].arrive(stage >= 0 && threadIdx.x % kWarpgroupThreads == 0);
  }

  TT_DEVICE void end_rows(const PagedWorkTile& work, const RowTotals& totals) {
    RowEnd ends[kThreadRows];
    write_statistics(params_, work, {work, warp_row(work), params_.schedule.heads.group}, totals,
                     params_.cache.scale, ends);
    send(ends);
  }

  // To the outputs, at the end of a work tile or of a part.
  TT_DEVICE void send(const RowEnd (&ends)[kThreadRows]) {
    ends_.wait_until_empty();
    const int lane = ptx::fresh_lane();
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i)
      shared_.ends[warp_ * kWarpRows + fragment_row(i, lane)] = ends[i];
    __syncwarp();
    ends_.full().arrive(lane == 0);
    ends_.advance();
  }

  const MlaParams& params_;
  MlaShared<kConfig>& shared_;
  int warp_;
  typename MlaShared<kConfig>::State stages_;
  PipelineState<1> ends_;
};

// A warpgroup of the MLA kernel that computes half of the columns of O = P V.
template <MlaConfig kConfig>
class MlaOutput {
 public:
  // `warp` is counted from the first of these warpgroups.
  TT_DEVICE MlaOutput(const MlaParams& params, MlaShared<kConfig>& shared, int warp)
      : cache_(params.latent),
        value_dim_(params.results.value_dim),
        part_steps_(params.part_steps),
        shared_(shared),
        warp_(warp),
        stages_(shared.pipeline),
        ends_(shared.ends_pipeline) {}

  TT_DEVICE void run() {
    WorkTileReader(shared_.scheduler).for_each([&](const PagedWorkTile& work) {
      const int steps = ptx::uniform(work.steps);
      unwidened_ = steps;
#pragma unroll 1
      for (int block = 0; block < kWidenedAhead; ++block) {
        const bool needs_a_stage_of_q = block == kWidenedAhead - 1;
        if (needs_a_stage_of_q && steps > 0) release_queries();
        widen(needs_a_stage_of_q ? block : kQueryStages + block);
      }
      Accumulator<kColumns> output = {};
      Carry<kColumns / 2> carry;
      RowEnd ends[kThreadRows];
      in_parts(
          steps, part_blocks<kMlaKeys>(part_steps_),
          [&](int count) {
#pragma unroll 1
            for (; count > 0; --count) add_block(output);
          },
          [&](bool first, bool last) {
            receive(ends);
            carry.take(output.values, first, last, {ends[0].factor, ends[1].factor});
          });
      receive(ends);
      write_rows<kConfig.element>(ends, output, first_column(), value_dim_);
    });
  }

 private:
  static constexpr int kColumns = kLatentColumns / kOutputWarpgroups;

  static constexpr int kWidenedAhead = MlaShared<kConfig>::kWidensLists ? 3 : 1;

  // The work tile's next block, if one is left, into a stage that lies so far `ahead`.
  TT_DEVICE void widen(int ahead) {
    if constexpr (MlaShared<kConfig>::kWidensLists) {
      if (unwidened_ == 0) return;
      --unwidened_;
      const auto stage = stages_.further(ahead);
      stage.wait_until_empty();
      shared_.landing.widen(widened_++, warp_, cache_, shared_.stages[stage.stage()],
                            shared_.listed[stage.stage()]);
      stage.full().arrive(ptx::fresh_lane() == 0);
    }
  }

  TT_DEVICE int first_column() const { return warp_ / 4 * kColumns; }
  TT_DEVICE void wait_for_p() const { shared_.p_ready[stages_.stage()].wait(stages_.parity()); }

  TT_DEVICE void release_queries() {
#pragma unroll
    for (int i = 0; i < kQueryStages; ++i) {
      wait_for_p();
      sync_warpgroup(1 + warp_ / 4);
      stages_.release_and_advance();
    }
  }

  // In two halves: see start_mma_accumulate_in_halves().
  TT_DEVICE void add_block(Accumulator<kColumns>& output) {
    wait_for_p();
    const float2 corrections =
        shared_.corrections[stages_.stage()][warp_ % 4 * 8 + ptx::lane() / 4];
    ptx::fence_async_proxy();  // on behalf of the scorer, which has no time for it
    if (ptx::any_lane(corrections.x != 1 || corrections.y != 1))
      output.scale_rows({corrections.x, corrections.y});
    // Where these warps widen, they are the bottleneck and not the scorer.
    if constexpr (!MlaShared<kConfig>::kWidensLists)
      shared_.qk_issued[stages_.stage()].wait(stages_.parity());

    const MlaStage<kConfig>& block = shared_.stages[stages_.stage()];
    const ptx::Descriptor probs = descriptor_of(block) + block.offset(0, kLatentColumns);
    const ptx::Descriptor values = descriptor_of(block) + block.offset(0, first_column());
    auto& halves = reinterpret_cast<float (&)[2][kColumns / 4]>(output.values);
    ptx::pin(output.values);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2 * kMlaKeys / kMmaDepth; ++i) {
      const int key = i / 2 * kMmaDepth;
      ptx::Wgmma<kColumns / 2, kConfig.mma_element()>::template run<ptx::Major::mn, ptx::Major::mn>(
          halves[i % 2], probs + block.offset(key, 0),
          values + block.offset(key, i % 2 * kColumns / 2), true);
    }
    ptx::wgmma_commit();
    widen(kWidenedAhead);
    wait_mma<0>(output);
    stages_.release_and_advance();
  }

  TT_DEVICE void receive(RowEnd (&ends)[kThreadRows]) {
    ends_.wait_until_full();
    const int lane = ptx::fresh_lane();
    const RowEnd* const own = shared_.ends + warp_ % 4 * kWarpRows;
    for (int i = 0; i < kThreadRows; ++i) ends[i] = own[fragment_row(i, lane)];
    __syncwarp();
    ends_.empty().arrive(lane == 0);
    ends_.advance();
  }

  const LatentCache& cache_;
  int value_dim_;  // read at run time: its branches keep ptxas from spilling as it reorders the
                   // stores
  const u32& part_steps_;
  MlaShared<kConfig>& shared_;
  int warp_;
  typename MlaShared<kConfig>::State stages_;
  PipelineState<1> ends_;
  int unwidened_ = 0;  // of the work tile's blocks
  u32 widened_ = 0;    // of all
};

template <MlaConfig kConfig>
class MlaDecode {
 public:
  static TT_DEVICE void run(const MlaParams& params) {
    Shared& shared = shared_memory<Shared>();
    const auto set_up = [&] {
      if (params.piece_rows >= kFewestTmaRows) ptx::prefetch_map(params.cache.map);
      shared.init(params);
    };
    const auto produce = [&](int warp) {
      if constexpr (kConfig.sparse) {
        gather(params, shared, warp);
      } else {
        if (warp == 0) schedule_work_tiles<kConfig.tile()>(params, shared.scheduler);
        if (warp == 1) load(params, shared);
        if (warp >= 2 && warp < 2 + kConvertWarps) convert(params, shared);
      }
    };
    run_roles<kConfig>(
        set_up, produce,
        [&](int warp) {
          if (warp < 4) {
            ptx::grow_registers<kConfig.scorer_registers>();
            MlaScorer<kConfig>(params, shared, warp).run();
          } else {
            ptx::grow_registers<kConfig.output_registers>();
            MlaOutput<kConfig>(params, shared, warp - 4).run();
          }
        },
        [&] {
          const auto guess = [&](const auto&... sides) {
            guess_first_work_tile<kConfig.tile(), 2 * kMlaKeys>(params, shared.scheduler, sides...);
          };
          kConfig.sparse ? guess() : guess(params.cache);
        });
  }

 private:
  using Shared = MlaShared<kConfig>;
  static constexpr int kConvertWarps = Shared::kConvertWarps;
  static_assert(sizeof(Shared) <= kConfig.shared_bytes());

  static TT_DEVICE void load(const MlaParams& params, Shared& shared) {
    with_way_of_loading(params, [&]<bool kByRows> {
      auto blocks = shared.kv_loader();
      WorkTileReader(shared.scheduler).for_each([&](PagedWorkTile& work) {
#pragma unroll 1
        for (int i = ptx::uniform(work.steps) > 0 ? kQueryStages : 0; i > 0; --i)
          blocks.leave_stage();
        blocks.template load<kByRows>(params, params.cache, work, shared.row_addresses,
                                      &shared.scheduler.wanted);
      });
    });
  }

  static TT_DEVICE void convert(const MlaParams& params, Shared& shared) {
    auto blocks = shared.kv_loader();
    WorkTileReader(shared.scheduler).for_each([&](const PagedWorkTile& work) {
      if (ptx::uniform(work.steps) == 0) return;
#pragma unroll 1
      for (int first = 0; first < kWarpgroupRows; first += kMlaKeys)
        blocks.fill_stage(
            [&](MlaStage<kConfig>& stage) { copy_queries(params, work, first, stage); });
      int seen = blocks.first_seen(work).end;
#pragma unroll 1
      for (int left = ptx::uniform(work.steps); left > 0; --left, seen += kMlaKeys)
        blocks.template convert_block<kConvertWarps>({0, seen}, params.piece_rows < kFewestTmaRows);
    });
  }

  // In place of the three roles above.
  static TT_DEVICE void gather(const MlaParams& params, Shared& shared, int warp) {
    typename Shared::State stages(shared.pipeline);
    u32 started = 0;
    // `copy(stage)` leaves its copies in flight. A warp arrives for two that would widen.
    const auto fill_stage = [&](auto copy) {
      stages.wait_until_empty();
      copy(shared.stages[stages.stage()]);
      stages.full().expect_copies();
      __syncwarp();
      stages.full().arrive(ptx::lane() < 1 + kConfig.fp8);
      stages.advance();
    };
    if (warp == 0) shared.finder = {};
#pragma unroll 1
    for (WorkTileReader reader(shared.scheduler);; reader.release_and_advance()) {
      if (warp == 0) {
        WorkTileFinder<kConfig.tile()> finder = shared.finder;
        schedule_work_tile(params, shared.scheduler, finder, reader.count(), [] {});
        shared.finder = finder;
      }
      PagedWorkTile& work = reader.wait();
      const int steps = ptx::uniform(work.steps);
      if (steps < 0) return;
      if (steps == 0) continue;
      KeyWalk keys(params, work);
      keys.start();
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
#pragma unroll 1
        for (int first = 0; step == 0 && first < kWarpgroupRows; first += kMlaKeys)
          fill_stage([&](auto& stage) { copy_queries(params, work, first, stage); });
        if constexpr (kConfig.fp8) {
          shared.landing.start(started++, warp, params.latent, keys.next());
        } else {
          fill_stage([&](auto& stage) {
            note_listed(shared.listed[stages.stage()], warp,
                        copy_wide_keys(stage, params.latent, keys.next()));
          });
        }
      }
      if constexpr (kConfig.fp8) stages.skip(steps);
    }
  }

  // A lane finds a row, and eight copy it together. Rows that do not exist are zero.
  static TT_DEVICE void copy_queries(const MlaParams& params, const PagedWorkTile& work,
                                     int first_row, MlaStage<kConfig>& stage) {
    const u32 lane = ptx::fresh_lane();
    const auto [token, head, exists] =
        PackedRows(work, Shared::first_row(work), params.schedule.heads.group)[first_row + lane];
    const u32 existing = ptx::lanes_where(exists);
    const i64 nope = params.q_nope.strides.of(work.request, token, head);
    const i64 pe = params.q_pe.strides.of(work.request, token, head);
    const u32 column = lane % 8 * 8;
#pragma unroll 1
    for (int first = 0; first < kMlaKeys; first += 4 * kConvertWarps) {
      const u32 row = first + thread_among<kConvertWarps>() / 8;
      const bool present = existing >> row & 1;
      const auto start = stage.place(row, column);
      const u16* const latent = params.q_nope.data + ptx::from_lane(nope, row) + column;
      const u16* const rotary = params.q_pe.data + ptx::from_lane(pe, row) + column;
#pragma unroll
      for (int skipped = 0; skipped < kLatentColumns; skipped += stage.kPanelColumns)
        ptx::copy_chunk(start.further(skipped), latent + skipped, present);
      if constexpr (kConfig.key_columns > kLatentColumns)
        ptx::copy_chunk(start.further(kLatentColumns), rotary, present);
    }
  }
};

}  // namespace truetile::kernels::sm90
