// Biases on Hopper. A block of the bias arrives with a stage of its kernel, and the accumulator of
// S = Q K^T starts from it, in the unit of the scores. So a bias takes no registers, and all that
// follows the MMA is as in plain attention.
#pragma once

#include "attention/sm90_params.hpp"
#include "core/element.cuh"
#include "core/smem_tile.cuh"
#include "core/tile_scheduler.cuh"

namespace truetile::kernels::sm90 {

// Tiles that share a dense bias run side by side, so that it comes from memory only once.
TT_DEVICE void put_sharers_together(WorkTile& work, const Schedule& schedule, u32 sharers) {
  if (sharers <= 1) return;
  const u32 flat_head = work.sequence.index * schedule.order.heads + work.head;
  Sequence& sequence = work.sequence;
  sequence.index = sequence.rows.batch = sequence.columns.batch = flat_head % sharers;
  work.head = flat_head / sharers;
}

// In each form, load() arrives on the barrier once, and announces `more_bytes` beside its own. `at`
// is the block's first key and query, as its column and row. read() gives each score of a warp
// `finish(bias, own_row, index)`. The warp's rows begin at `row` within the block.
template <BiasForm kForm, int kQueries, int kKeys>
struct BiasBlock;

// The table has been staged: it is padded float32.
template <int kQueries, int kKeys>
struct alignas(16) BiasBlock<BiasForm::relative, kQueries, kKeys> {
  float diagonals[kQueries + kKeys];

  TT_DEVICE void load(const auto& params, ptx::BoxCorner at, ptx::Mbarrier& loaded,
                      u32 more_bytes) {
    const BiasTable& table = params.masking.biases[kRelativeBias];
    loaded.arrive_expecting(sizeof(diagonals) + more_bytes);
    ptx::bulk_load(ptx::shared_address(diagonals),
                   static_cast<const float*>(table.data) + at.head * table.head_stride +
                       (at.column - at.row - kQueries),
                   sizeof(diagonals), loaded, ptx::EvictionPolicy(false));
  }

  // The thread's second row repeats the values of its first, so half as many are read.
  template <bool kRowsAreKeys, int kColumns>
  TT_DEVICE void read(Accumulator<kColumns>& scores, int row, const auto& params,
                      auto finish) const {
    constexpr int kSign = kRowsAreKeys ? -1 : 1;
    const u32 lane = ptx::fresh_lane();
    const float* const first =
        diagonals + kQueries + kSign * (fragment_column(lane) - row - fragment_row(0, lane));
    scores.for_each([&](float& score, int own_row, int index) {
      score = finish(first[kSign * (scores.column_offset(index) - 8 * own_row)], own_row, index);
    });
  }
};

// It has room for float32.
template <int kQueries, int kKeys>
struct BiasBlock<BiasForm::dense, kQueries, kKeys> {
  union {
    SmemTile<Element::bfloat16, kQueries, kKeys> halves;
    SmemTile<Element::float32, kQueries, kKeys> floats;
  };

  TT_DEVICE void load(const auto& params, ptx::BoxCorner at, ptx::Mbarrier& loaded,
                      u32 more_bytes) {
    const bool wide = params.masking.biases[kDenseBias].element == Element::float32;
    const u32 bytes = wide ? floats.kBytes : halves.kBytes;
    loaded.arrive_expecting(bytes + more_bytes);
#pragma unroll 1
    for (u32 byte = 0; byte < bytes; byte += halves.kPanelBytes) {
      ptx::tma_load(halves.address() + byte, params.bias.map, at, loaded);
      at.column += wide ? floats.kPanelColumns : halves.kPanelColumns;
    }
  }

  template <bool kRowsAreKeys, int kColumns>
  TT_DEVICE void read(Accumulator<kColumns>& scores, int row, const auto& params,
                      auto finish) const {
    with_element(params.masking.biases[kDenseBias].element, [&]<Element kElement>() {
      if constexpr (kElement == Element::float32) {
        read_floats<kRowsAreKeys>(scores, row);
      } else {
        read_halves<kElement, kRowsAreKeys>(scores, row);
      }
      scores.for_each(
          [&](float& score, int own_row, int index) { score = finish(score, own_row, index); });
    });
  }

 private:
  template <Element kElement, bool kRowsAreKeys, int kColumns>
  TT_DEVICE void read_halves(Accumulator<kColumns>& scores, int row) const {
    const int lane = ptx::fresh_lane();
#pragma unroll
    for (int column = 0; column < kColumns; column += kMmaDepth) {
      u32 pairs[4];
      if constexpr (kRowsAreKeys) {
        const int crossed = (lane & 7) | (lane >> 1 & 8) | (lane << 1 & 16);
        ptx::load_matrices_transposed(
            pairs, halves.slice_address(0, row, crossed) + halves.row_offset(column));
      } else {
        ptx::load_matrices(pairs, halves.slice_address(row, column, lane));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        scores.values[column / 2 + 2 * i] = ptx::widen(pairs[i], kElement);
        scores.values[column / 2 + 2 * i + 1] = ptx::widen(pairs[i] >> 16, kElement);
      }
    }
  }

  template <bool kRowsAreKeys, int kColumns>
  TT_DEVICE void read_floats(Accumulator<kColumns>& scores, int row) const {
    const u32 lane = ptx::fresh_lane();
    scores.for_each([&](float& score, int own_row, int index) {
      const int across = row + fragment_row(own_row, lane);
      const int group = index / 2 * 8;
      u32 offset;
      if constexpr (kRowsAreKeys) {
        offset = floats.swizzled(floats.offset(fragment_column(lane) + index % 2, across)) +
                 floats.row_offset(group);
      } else {
        const u32 first = floats.swizzled(floats.offset(across, 0) + 4 * fragment_column(lane));
        offset = (first ^ group % floats.kPanelColumns * 4) +
                 floats.offset(0, group & -floats.kPanelColumns) + index % 2 * 4;
      }
      score = *reinterpret_cast<const float*>(floats.storage + offset);
    });
  }
};

// A base of a kernel's shared memory, which takes none without a bias.
template <BiasForm kForm, int kQueries, int kKeys, int kStages>
struct BiasStages {
  BiasBlock<kForm, kQueries, kKeys> blocks[kStages];
  alignas(16) float levels[kStages][kQueries];  // see bias_levels.hpp

  TT_DEVICE void load_bias(int stage, const auto& params, ptx::BoxCorner at,
                           ptx::Mbarrier& loaded) {
    blocks[stage].load(params, at, loaded, sizeof(levels[0]));
    ptx::bulk_load(ptx::shared_address(levels[stage]),
                   params.masking.levels.of({at.batch}, at.head) + at.row, sizeof(levels[0]),
                   loaded, ptx::EvictionPolicy(false));
  }

  // Levels are rare, so the bias is read without waiting for them, and again if there are any.
  template <bool kRowsAreKeys, int kColumns>
  TT_DEVICE void start_from_bias(Accumulator<kColumns>& scores, int stage, int row,
                                 const auto& params) const {
    static_assert(!kRowsAreKeys || kQueries == 2 * kWarpThreads);
    const auto read = [&](auto level_of) {
      blocks[stage].template read<kRowsAreKeys>(
          scores, row, params, [&](float bias, int own_row, int index) {
            // Rounding towards 0 never overflows.
            return __fmul_rz(bias - level_of(own_row, index), params.bias.to_score);
          });
    };
    const float* const own = levels[stage] + (kRowsAreKeys ? 0 : row);
    const float2 some = reinterpret_cast<const float2*>(
        own)[ptx::fresh_lane() % (kRowsAreKeys ? kWarpThreads : kWarpRows / 2)];
    read([](int, int) { return 0.0F; });
    if (ptx::any_lane(some.x != 0 || some.y != 0)) [[unlikely]] {
      const u32 lane = ptx::fresh_lane();
      read([&](int own_row, int index) {
        return own[kRowsAreKeys ? fragment_column(lane) + scores.column_offset(index)
                                : fragment_row(own_row, lane)];
      });
    }
  }
};

template <int kQueries, int kKeys, int kStages>
struct BiasStages<BiasForm::none, kQueries, kKeys, kStages> {};

}  // namespace truetile::kernels::sm90
