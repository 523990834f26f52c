// Decodes over a paged cache, from Ampere on: 16 or 32 packed rows, at dims up to 128. In a kernel
// that is made for prefills, one warp would do all the arithmetic of so few rows, and a short call
// would mostly wait for the pipeline to start.
//
// Here the warps of a CTA divide each block of keys. A warp copies its own share into its own ring
// of stages, and keeps a softmax of its own, so the mainloop has no barrier. An e4m3 cache is
// widened in registers. At the end the warps' results are combined in shared memory.
//
// Memory bounds it. Guessing the first work tile and fetching its keys into L2, as Hopper's kernel
// does, costs a short call up to 4 us here, even after a write to the cache. A cache hint on its
// cp.async makes ptxas 13.0 emit an illegal instruction.
//
// For each strip, registers hold Q (dim / 4), O (dim / 2) and S.
#pragma once

#include "paged/epilogue.cuh"
#include "paged/sm80_kv_loader.cuh"

namespace truetile::kernels::sm80 {

template <DecodeConfig kConfig>
class PagedDecode {
 public:
  static TT_DEVICE void run(const PagedParams& params) {
    Shared& shared = shared_memory<Shared>();
    const int warp = ptx::uniform(threadIdx.x / kWarpThreads);
    shared.scheduler.for_each(params, [&](PagedWorkTile& work) {
      attend(params, shared, work, warp);
      __syncthreads();
#pragma unroll 1
      for (int unit = warp; unit < kStrips * kDim / kUnitColumns; unit += kConfig.warps)
        combine(params, shared, work, unit % kStrips, unit / kStrips * kUnitColumns);
    });
  }

 private:
  static constexpr Element kElement = kConfig.element;
  static constexpr int kDim = kConfig.dim;
  static constexpr int kStrips = kConfig.strips;
  static constexpr int kKeys = kConfig.warp_keys();
  static constexpr int kBlockKeys = kConfig.tile().block_keys;
  static constexpr int kStages = kConfig.stages;
  static constexpr int kUnitColumns = 32;  // that a warp combines at once

  using Tile = SmemTile<kConfig.fp8 ? Element::float8_e4m3 : kElement, kKeys, kDim>;
  using Scores = Accumulator<kKeys>[kStrips];
  using Output = Accumulator<kDim>[kStrips];

  struct Stage {
    Tile k;
    Tile v;
  };

  // A warp's normalised output. Rows are padded against bank conflicts.
  struct Result {
    float out[kStrips * kWarpRows][kDim + 8];
    Denominator denominators[kStrips * kWarpRows];
  };

  struct Shared {
    union {
      Stage stages[kStages];
      Result result;
    } of_warp[kConfig.warps];
    PagedTileScheduler<kConfig.tile()> scheduler;
  };
  static_assert(sizeof(Shared) == kConfig.shared_bytes() && sizeof(Shared) <= kPortableSharedBytes);

  // Starts to copy a warp's share of a block. Slots past the work tile's last key are neither
  // looked up nor read, and become zeros. A page id outside the pool marks the work tile as broken.
  static TT_DEVICE void copy_keys(Stage& stage, const PagedParams& params, PagedWorkTile& work,
                                  int first_key) {
    constexpr int kRowLanes = Tile::kRowBytes / 16;
    constexpr int kRoundRows = kWarpThreads / kRowLanes;
    const u32 lane = ptx::fresh_lane();
    const int first_row = lane / kRowLanes;
    const int byte = lane % kRowLanes * 16;
    const int last_key = work.keys.end - 1;
    const u8* const entries = params.entries + work.request.index * params.entry_strides[0];
    const u32 kv_head = work.kv_head;
    PageSlot slots[kKeys / kRoundRows];
#pragma unroll
    for (int i = 0; i < kKeys / kRoundRows; ++i)
      slots[i] = look_up(params, entries, min(first_key + first_row + i * kRoundRows, last_key));
    const auto copy = [&](Tile& tile, const CacheSide& side) {
      const u8* const head = side.data + kv_head * side.head_bytes + byte;
#pragma unroll
      for (int i = 0; i < kKeys / kRoundRows; ++i) {
        const int row = first_row + i * kRoundRows;
        const u8* const source =
            head + slots[i].id * side.page_bytes + slots[i].slot * side.slot_bytes;
        const u32 destination = tile.address() + Tile::swizzled(Tile::row_offset(row) + byte);
#pragma unroll
        for (int panel = 0; panel < Tile::kPanels; ++panel) {
          const int skipped = panel * Tile::kRowBytes;
          ptx::copy_chunk(
              destination + panel * Tile::kPanelBytes, source + skipped,
              slots[i].in_pool && first_key + row <= last_key && byte + skipped < side.row_bytes);
        }
      }
    };
    for (PageSlot& slot : slots) slot.slot += work.request.first_slot;
    copy(stage.k, params.k);
    copy(stage.v, params.v);
    for (const PageSlot& slot : slots) {
      if (!slot.in_pool) work.request.kind = Sequence::Kind::broken;
    }
  }

  // ldmatrix gives a lane four adjacent codes of each 16. So with an e4m3 cache, those are its
  // columns of Q and of O too.
  static TT_DEVICE int column_of(int half) {
    return kConfig.fp8 ? 2 * fragment_column() + 2 * half : fragment_column() + 8 * half;
  }

  static TT_DEVICE u32 widened(u32 codes, int half) {
    return e4m3x2_to_pair<kElement>(ptx::half_of(codes, half));
  }

  static TT_DEVICE void load_queries(Operand<kDim>& q, const PagedParams& params,
                                     const PagedWorkTile& work, int strip) {
    const PackedRows rows = rows_of(params, work, strip);
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const auto [token, head, exists] = rows[fragment_row(row)];
      const u16* const source = params.q.data + params.q.strides.of(work.request, token, head);
      if (kConfig.fp8 && params.e4m3_queries) {
#pragma unroll
        for (int slice = 0; slice < kDim / kMmaDepth; ++slice) {
          const auto* const own = source + (slice * kMmaDepth + column_of(0)) / 2;
          const u32 codes = exists && slice * kMmaDepth < params.head_dim
                                ? *reinterpret_cast<const u32*>(own)
                                : 0;
          for (int half = 0; half < 2; ++half)
            q.slices[slice][2 * half + row] = widened(codes, half);
        }
        continue;
      }
#pragma unroll
      for (int i = 0; i < kDim / 8; ++i) {
        const bool present = exists && 8 * i < params.head_dim;
        const auto* const pair = source + i / 2 * kMmaDepth + column_of(i % 2);
        q.slices[i / 2][i % 2 * 2 + row] = present ? *reinterpret_cast<const u32*>(pair) : 0;
      }
    }
  }

  static TT_DEVICE PackedRows rows_of(const PagedParams& params, const PagedWorkTile& work,
                                      int strip) {
    return {work, work.row + strip * kWarpRows, params.schedule.heads.group};
  }

  // Calls `visit(key, column, matrices)` for each 16 keys by 32 codes.
  template <bool kTransposed>
  static TT_DEVICE void for_each_slice(const Tile& codes, auto visit) {
    const u32 lane = ptx::fresh_lane();
    const auto start = codes.place(lane % 16, lane / 16 * 16);
#pragma unroll
    for (int i = 0; i < kKeys / 16 * kDim / 32; ++i) {
      const int key = i / (kDim / 32) * 16;
      const int column = i % (kDim / 32) * 32;
      const u32 address = start.further(column) + Tile::row_offset(key);
      u32 matrices[4];
      kTransposed ? ptx::load_matrices_transposed(matrices, address)
                  : ptx::load_matrices(matrices, address);
      visit(key, column, matrices[0], matrices[1]);
      visit(key, column + 16, matrices[2], matrices[3]);
    }
  }

  static TT_DEVICE void multiply_keys(Scores& scores, const Operand<kDim> (&q)[kStrips],
                                      const Tile& k) {
    if constexpr (kConfig.fp8) {
      for_each_slice<false>(k, [&](int key, int column, u32 upper, u32 lower) {
        u32 a[kStrips][4];
        for (int strip = 0; strip < kStrips; ++strip) rows_held(q)(a[strip], strip, column);
        multiply_slices<kElement>(
            scores, a, key,
            {widened(upper, 0), widened(upper, 1), widened(lower, 0), widened(lower, 1)});
      });
    } else {
      multiply_transposed<kDim>(scores, rows_held(q), k);
    }
  }

  static TT_DEVICE void multiply_values(Output& output, const Scores& probs, const Tile& v) {
    if constexpr (kConfig.fp8) {
      for_each_slice<true>(v, [&](int key, int column, u32 upper, u32 lower) {
        u32 a[kStrips][4];
        for (int strip = 0; strip < kStrips; ++strip)
          rounded<kElement>(probs)(a[strip], strip, key);
        // From two columns of each of two keys, to two keys of the even and of the odd column.
        upper = __byte_perm(upper, 0, 0x3120);
        lower = __byte_perm(lower, 0, 0x3120);
        multiply_slices<kElement>(
            output, a, column,
            {widened(upper, 0), widened(lower, 0), widened(upper, 1), widened(lower, 1)});
      });
    } else {
      multiply(output, rounded<kElement>(probs), v);
    }
  }

  // Leaves the result of the warp's share of the keys in shared memory.
  static TT_DEVICE void attend(const PagedParams& params, Shared& shared, PagedWorkTile& work,
                               int warp) {
    auto& own = shared.of_warp[warp];
    int key = ptx::uniform(work.top_key) + warp * kKeys;
    int steps = ptx::uniform(work.steps);
    if (steps > 0 && key >= ptx::uniform(work.keys.end)) --steps, key -= kBlockKeys;

    const auto start_copies = [&](int stage, int ahead) {
      if (ahead < steps) copy_keys(own.stages[stage], params, work, key - ahead * kBlockKeys);
      ptx::commit_copies();
    };
    Operand<kDim> q[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) load_queries(q[strip], params, work, strip);
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) start_copies(stage, stage);
    if (const HeadTable& sinks = params.results.sinks; sinks.data != nullptr)
      ptx::prefetch_line(address_of(sinks, 0, work.kv_head * params.schedule.heads.group.value));

    const auto key_scale = [&] { return score_scale<kConfig.fp8>(params, work); };
    const OnlineSoftmax<kElement> unused(params.scores.to_log2 *
                                         (params.scores.biased || steps == 0 ? 1 : key_scale()));
    OnlineSoftmax<kElement> softmax[] = {unused, unused};
    Output output = {};
    SoftmaxCarry<kElement> carries[kStrips];
    Carry<kDim / 2> output_carries[kStrips];
    const FastDivmod& group = params.schedule.heads.group;
    const auto tokens = [&] { return tokens_of(group, work.row, kConfig.tile().rows); };
    const Range clear =
        params.scores.biased ? Range{} : work.request.band.keys_seen_by_all(tokens());
    const Range plain = {ptx::uniform(clear.begin), ptx::uniform(clear.end)};
    int stage = 0;

    const auto step = [&] {
      Scores scores = {};
      ptx::wait_for_copy_groups<kStages - 1>();
      __syncwarp();
      multiply_keys(scores, q, own.stages[stage].k);
      if (key < plain.begin || key + kKeys > plain.end) [[unlikely]] {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          if (params.scores.biased) {
            score_modifier_of(params.scores, key_scale(), work, rows_of(params, work, strip))
                .apply(scores[strip], key);
            mask_new_tokens(scores[strip], params, work, work.row + strip * kWarpRows, key);
          }
          BandMask(work.request.band, tokens(), work.row + strip * kWarpRows, group.value)
              .apply(scores[strip], key, -ptx::infinity());
        }
      }
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip)
        softmax[strip].absorb(scores[strip], carries[strip], output[strip]);
      multiply_values(output, scores, own.stages[stage].v);
      __syncwarp();
      start_copies(stage, kStages);
      stage = stage + 1 == kStages ? 0 : stage + 1;
      key -= kBlockKeys;
      --steps;
    };
    in_parts(
        steps, part_blocks<kKeys>(params.part_steps),
        [&](int count) {
#pragma unroll 1
          for (const int end = steps - count; steps != end;) step();
        },
        [&](bool first, bool last) {
#pragma unroll
          for (int strip = 0; strip < kStrips; ++strip) {
            output_carries[strip].take(output[strip].values, first, last,
                                       softmax[strip].end_part(carries[strip], first, last));
          }
        });
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip)
      leave(own.result, strip, softmax[strip].finish(), output[strip]);
  }

  static TT_DEVICE void leave(Result& result, int strip, const RowTotals& totals,
                              Accumulator<kDim>& output) {
    output.scale_rows(totals.normalizer);
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      const int row = strip * kWarpRows + fragment_row(i);
      result.denominators[row] = totals.denominator[i];
#pragma unroll
      for (int pair = 0; pair < kDim / 8; ++pair) {
        const int first = kConfig.fp8 ? pair / 2 * 4 + pair % 2 : 2 * pair;
        *reinterpret_cast<float2*>(&result.out[row][pair / 2 * kMmaDepth + column_of(pair % 2)]) = {
            output.at(i, first), output.at(i, first + (kConfig.fp8 ? 2 : 1))};
      }
    }
  }

  // Some columns of a strip. Each such unit writes the same statistics.
  static TT_DEVICE void combine(const PagedParams& params, const Shared& shared,
                                const PagedWorkTile& work, int strip, int first_column) {
    RowTotals totals;
    Accumulator<kUnitColumns> output = {};
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      const int row = strip * kWarpRows + fragment_row(i);
      Denominator shares[kConfig.warps];
      float largest = -kLargestFloat;
#pragma unroll
      for (int warp = 0; warp < kConfig.warps; ++warp) {
        shares[warp] = shared.of_warp[warp].result.denominators[row].finite();
        largest = fmaxf(largest, shares[warp].power);
      }
      float sum = 0;
#pragma unroll
      for (Denominator& share : shares) sum += share.sum *= ptx::exp2(share.power - largest);
      const float normalizer = sum == 0 ? 0 : ptx::reciprocal(sum);
#pragma unroll
      for (int warp = 0; warp < kConfig.warps; ++warp) {
        const float* const columns =
            shared.of_warp[warp].result.out[row] + first_column + fragment_column();
#pragma unroll
        for (int index = 0; index < output.kPerRow; index += 2) {
          const float2 pair =
              *reinterpret_cast<const float2*>(columns + output.column_offset(index));
          output.at(i, index) += shares[warp].sum * normalizer * pair.x;
          output.at(i, index + 1) += shares[warp].sum * normalizer * pair.y;
        }
      }
      totals.normalizer[i] = 1;
      totals.lse[i] = (largest + ptx::log2(sum)) * kLn2;
      totals.denominator[i] = {largest, sum};
    }
    RowEnd ends[kThreadRows];
    write_statistics(params, work, rows_of(params, work, strip), totals, params.v.scale, ends);
    write_rows<kElement>(ends, output, first_column, params.results.value_dim - first_column);
  }
};

}  // namespace truetile::kernels::sm80
