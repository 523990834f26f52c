// Multi-head latent attention from Ampere on, for one or two strips of 16 rows a CTA.
//
// Q and O are too wide for one warp's registers, so four warps share a strip. Each holds a quarter
// of Q's columns, and multiplies those by a block of 32 keys. They add their scores through shared
// memory, all four take the softmax, and each computes 128 columns of O += P V. Those values are
// the columns that it has just read as keys, so a strip reads a block from shared memory only
// twice.
//
// A warp that issues cp.async stalls until the copies flow. So on Hopper, two further warps
// gather a list's 16-bit keys, which gains 11% on an H100.
//
// Shared memory holds two blocks of keys, and the scores of every warp.
#pragma once

#include "attention/mask.cuh"
#include "core/sm80_tile.cuh"
#include "mla/gather.cuh"
#include "paged/epilogue.cuh"
#include "paged/sm80_kv_loader.cuh"

namespace truetile::kernels::sm80 {

template <MlaConfig kConfig>
class MlaDecode {
 public:
  static TT_DEVICE void run(const MlaParams& params) {
    Shared& shared = shared_memory<Shared>();
    const int warp = ptx::uniform(threadIdx.x / kWarpThreads);
    if (!has_rotary(params)) {
      for (int i = threadIdx.x; i < 2 * Block::kPanelBytes / 16; i += kConfig.threads()) {
        ptx::store_four_words(
            shared.keys[i % 2].address() + Block::offset(0, kLatentColumns) + i / 2 * 16,
            {0, 0, 0, 0});
      }
    }
    if (kLoaders > 0 && warp >= kWarps)
      return shared.scheduler.template for_each<false>(
          params, [&](PagedWorkTile& work) { load(params, shared, work); });
    shared.scheduler.for_each(params, [&](PagedWorkTile& work) {
      const int row = work.row + warp / kQuarters * kWarpRows;
      const auto rows = [&] {
        return PackedRows(work, work.row + warp / kQuarters * kWarpRows,
                          params.schedule.heads.group);
      };
      const float scale = params.scale * (kConfig.sparse ? 1 : value_of(params.cache.scale, 0, 0));
      OnlineSoftmax<kConfig.element> softmax(params.scales_first ? kLog2E : scale * kLog2E);
      Accumulator<kColumns> output[1] = {};
      const int steps = ptx::uniform(work.steps);
      const int top_key = ptx::uniform(work.top_key);
      const bool gathers = kConfig.sparse && kLoaders == 0 && warp < kGatherWarps;
      KeyWalk keys(params, work);
      if (gathers && steps > 0) keys.start();
      const auto copy = [&](u32 step) {
        if (step >= steps) return;
        if constexpr (kConfig.sparse) {
          if (gathers) gather(params.latent, keys.next(), shared, step % 2, gathering_thread());
        } else {
          copy_paged<Copy>(shared.keys[step % 2], params, params.cache, kMlaKeyColumns, work,
                           top_key - step * kKeys);
        }
      };
      if constexpr (kConfig.sparse) maxima_of(shared).clear();

      copy(0);
      const Queries q[] = {read_queries(params, work, rows(), warp % kQuarters)};
      const BandMask mask(work.request.band, {0, work.request.band.queries}, row,
                          params.schedule.heads.group.value);
      SoftmaxCarry<kConfig.element> carry;
      Carry<kColumns / 2> output_carry;
      u32 step = 0;
      const auto add_block = [&] {
        Block& block = shared.keys[step % 2];
        if constexpr (kLoaders == 0) ptx::wait_for_copies();
        if constexpr (!kConfig.sparse) {
          Copy::finish(block);
        } else if (gathers) {
          widen(params.latent, shared, step % 2);
        }
        __syncthreads();
        copy(step + 1);
        // Read anew, or the addresses that follow from it are kept, and spilled.
        const int own_warp = ptx::uniform(ptx::fresh_thread() / kWarpThreads);
        Accumulator<kKeys> scores[1] = {};
        score(scores, q, block, shared, own_warp);
        if (params.scales_first) scores[0].scale_rows({scale, scale});
        if constexpr (kConfig.sparse) {
          mask_unlisted(scores[0], shared.listed[step % 2]);
          if (params.maxima != nullptr) maxima_of(shared).add(scores[0]);
        } else {
          mask.apply(scores[0], top_key - step * kKeys, -ptx::infinity());
        }
        softmax.absorb(scores[0], carry, output[0]);
        multiply(output, rounded<kConfig.element>(scores), block,
                 static_cast<u32>(own_warp) % kQuarters * kColumns);
      };
      in_parts(
          steps, part_blocks<kKeys>(params.part_steps),
          [&](int count) {
#pragma unroll 1
            for (const u32 end = step + count; step < end; ++step) add_block();
          },
          [&](bool first, bool last) {
            output_carry.take(output[0].values, first, last, softmax.end_part(carry, first, last));
          });

      // All four write the same statistics.
      if (kConfig.sparse && params.maxima != nullptr) maxima_of(shared).raise(params, work, rows());
      RowEnd ends[kThreadRows];
      write_statistics(params, work, rows(), softmax.finish(), params.cache.scale, ends);
      write_rows<kConfig.element>(ends, output[0], warp % kQuarters * kColumns, kColumns);
    });
  }

 private:
  static constexpr int kKeys = kConfig.block_keys;
  static constexpr int kQuarters = kConfig.strip_warps;
  static constexpr int kWarps = kConfig.strips * kQuarters;  // that compute
  static constexpr int kLoaders = kConfig.loader_warps;
  static constexpr int kColumns = kLatentColumns / kQuarters;
  static constexpr int kDepth = kMlaKeyColumns / kQuarters;
  using Block = SmemTile<kConfig.element, kKeys, kMlaKeyColumns>;
  using Copy = TileCopy<kWarps * kWarpThreads, kConfig.fp8>;
  using Queries = Operand<kDepth>;

  struct Shared {
    Block keys[2];
    float4 scores[kConfig.strips * kQuarters][kKeys / 8][kWarpThreads];
    alignas(16) u8 scales[2][kConfig.sparse ? kKeys : 1][kMostScaleBytes];
    u32 listed[2];
    RowMaxima maxima[kConfig.sparse ? kWarps * kWarpThreads : 1];
    PagedTileScheduler<kConfig.tile()> scheduler;
  };
  static_assert(sizeof(Shared) == kConfig.shared_bytes() && sizeof(Shared) <= kPortableSharedBytes);

  // Starts to copy a block of a list. Codes land in the first half of the place of their values.
  static TT_DEVICE void gather(const LatentCache& cache, const GatheredKey& key, Shared& shared,
                               int stage, u32 own) {
    note_listed(shared.listed[stage], own / kWarpThreads, ptx::lanes_where(key.listed));
    if constexpr (!kConfig.fp8) return void(copy_wide_keys(shared.keys[stage], cache, key, own));
    const int column = own % 4 * kChunkCodes;
    const auto start = shared.keys[stage].place(own / 4, column);
#pragma unroll
    for (int first = 0; first < kLatentColumns; first += Block::kPanelColumns) {
      if (first < cache.code_columns)
        ptx::copy_chunk<false>(start.further(first), key.row + first + column, key.listed);
    }
    for (int half = 0; half < 2; ++half) {
      ptx::copy_chunk<false>(
          start.further(8 * half) + cache.code_columns / Block::kPanelColumns * Block::kPanelBytes,
          key.row + cache.wide_offset + 2 * column + 16 * half, key.listed);
    }
    const int byte = own % 4 * sizeof(u32);
    ptx::copy_word(shared.scales[stage][own / 4] + byte, key.scales + byte,
                   key.listed && byte < cache.scale_bytes ? sizeof(u32) : 0);
  }

  // Once the warp's own copies have landed.
  static TT_DEVICE void widen(const LatentCache& cache, Shared& shared, int stage) {
    if constexpr (!kConfig.fp8) return;
    const u32 own = gathering_thread();
    __syncwarp();
    const auto place = shared.keys[stage].place(own / 4, own % 4 * kChunkCodes);
    constexpr int kPanels = PanelScales::kPanels;
    constexpr int kAhead = 3;
    const PanelScales& table = cache.panel_scales;
    u32 codes[kPanels][4];
    u32 words[kPanels];
#pragma unroll
    for (int panel = -kAhead; panel < kPanels; ++panel) {
      if (const int next = panel + kAhead; next < kPanels) {
        ptx::load_four_words(codes[next], place.further(next * Block::kPanelColumns));
        words[next] =
            *reinterpret_cast<const u32*>(shared.scales[stage][own / 4] + table.offsets[next]);
      }
      if (panel < 0) continue;
      if (panel == kPanels - 1 && cache.code_columns < kLatentColumns) break;
      widen_codes<Block>(place, panel * Block::kPanelColumns, codes[panel],
                         panel_scale(words[panel], table.rotations[panel], table));
    }
  }

  // By the two loader warps, each of which stands for two gathering warps.
  static TT_DEVICE void load(const MlaParams& params, Shared& shared, PagedWorkTile& work) {
    const int steps = ptx::uniform(work.steps);
    const auto own = [](int half) { return gathering_thread() + half * kLoaders * kWarpThreads; };
    KeyWalk keys[] = {{params, work, own(0)}, {params, work, own(1)}};
    for (int half = 0; half < 2 && steps > 0; ++half) keys[half].start();
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      for (int half = 0; half < 2; ++half)
        gather(params.latent, keys[half].next(), shared, step % 2, own(half));
      ptx::wait_for_copies();
      __syncthreads();
    }
  }

  static TT_DEVICE RowMaxima& maxima_of(Shared& shared) {
    return shared.maxima[kConfig.sparse ? ptx::fresh_thread() : 0];
  }

  static TT_DEVICE bool has_rotary(const MlaParams& params) {
    return !kConfig.sparse || params.latent.columns() > kLatentColumns;
  }

  // The quarter's latent columns, and then its 16 rotary ones.
  static TT_DEVICE Queries read_queries(const MlaParams& params, const PagedWorkTile& work,
                                        const PackedRows& rows, int quarter) {
    Queries q = {};
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      const auto [token, head, exists] = rows[fragment_row(i)];
      const auto start_of = [&](const QueryRows& part, int columns) {
        return part.data + part.strides.of(work.request, token, head) + quarter * columns +
               fragment_column();
      };
      const u16* const latent = start_of(params.q_nope, kColumns);
      const u16* const rotary = start_of(params.q_pe, kDepth - kColumns);
#pragma unroll
      for (int column = 0; column < kDepth; column += 8) {
        const u16* const pair = column < kColumns ? latent + column : rotary + column - kColumns;
        if (exists && (column < kColumns || has_rotary(params)))
          q.slices[column / kMmaDepth][column / 8 % 2 * 2 + i] =
              *reinterpret_cast<const u32*>(pair);
      }
    }
    return q;
  }

  // Every warp sums the same pairs, so that all four get the same P.
  static TT_DEVICE void score(Accumulator<kKeys> (&scores)[1], const Queries (&q)[1],
                              const Block& block, Shared& shared, int warp) {
    const u32 quarter = warp % kQuarters;
    multiply_transposed<kDepth>(scores, rows_held(q), block, [&](u32 column) {
      return column < kColumns ? quarter * kColumns + column : kLatentColumns + quarter * kMmaDepth;
    });
    float* const values = scores[0].values;
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i)
      shared.scores[warp][i][ptx::lane()] = {values[4 * i], values[4 * i + 1], values[4 * i + 2],
                                             values[4 * i + 3]};
    ptx::named_barrier_sync(1, kWarps * kWarpThreads);
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      const auto part = [&](int other) { return shared.scores[warp ^ other][i][ptx::lane()]; };
      const float4 parts[] = {part(1), part(2), part(3)};
      float* const sums = values + 4 * i;
      sums[0] = (sums[0] + parts[0].x) + (parts[1].x + parts[2].x);
      sums[1] = (sums[1] + parts[0].y) + (parts[1].y + parts[2].y);
      sums[2] = (sums[2] + parts[0].z) + (parts[1].z + parts[2].z);
      sums[3] = (sums[3] + parts[0].w) + (parts[1].w + parts[2].w);
    }
  }
};

}  // namespace truetile::kernels::sm80
