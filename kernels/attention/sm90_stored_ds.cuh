// How a dKdV kernel leaves its dS in global memory, for sm90_backward_dq_from_ds.cuh.
#pragma once

#include "attention/sm90_params.hpp"
#include "core/fragment.cuh"
#include "core/tile_scheduler.cuh"

namespace truetile::kernels::sm90 {

// One consumer's strip of keys. A register of an operand is one core matrix across the warp, so dS
// leaves in whole lines and never passes through shared memory.
template <bool kEnabled>
class DsWriter {
 public:
  // Fills in what lies between the strip's visible queries and the edges of their squares.
  TT_DEVICE DsWriter(const StoredDs& stored, const WorkTile& work, Range heads, Range keys)
      : stored_(stored) {
    if (!kEnabled || stored.data == nullptr) return;
    const Range seen = work.sequence.band.keys_seen_by_any(keys);
    if (ptx::any_lane(seen.empty() || keys.empty())) return;
    queries_ = {ptx::uniform(seen.begin & -kCore), ptx::uniform(round_up(seen.end, kCore))};
    strip_ = ptx::uniform(stored.strip(work.sequence.index, 0, keys.begin));
#pragma unroll 1
    for (int head = heads.begin; head < heads.end; ++head) {
      clear(head, {queries_.begin & -StoredDs::kSide, queries_.begin});
      clear(head, {queries_.end, round_up(queries_.end, StoredDs::kSide)});
    }
  }

  template <int kQueries>
  TT_DEVICE void write(const Operand<kQueries>& ds, int head, int first_query) const {
    if (!kEnabled || stored_.data == nullptr) return;
    u8* const words = own_words(head, first_query);
#pragma unroll
    for (int query = 0; query < kQueries; query += kCore) {
      const u32* const pair = ds.slices[query / kMmaDepth] + query % kMmaDepth / 4;
      const bool seen = first_query + query >= queries_.begin && first_query + query < queries_.end;
      store(words + query * StoredDs::kQueryBytes, pair[0], pair[1], seen);
    }
  }

 private:
  static constexpr int kCore = StoredDs::kCoreSide;

  TT_DEVICE u8* own_words(int head, int query) const {
    const int thread = threadIdx.x % kWarpgroupThreads;
    const int square = strip_ + head * stored_.head_squares;
    return stored_.data + i64{square * StoredDs::kSide + query} * StoredDs::kQueryBytes +
           (thread + (thread & -kWarpThreads)) * sizeof(u32);
  }

  static TT_DEVICE void store(u8* words, u32 upper, u32 lower, bool condition = true) {
    ptx::store_once(words, upper, condition);
    ptx::store_once(words + StoredDs::kCoreBytes, lower, condition);
  }

  TT_DEVICE void clear(int head, Range queries) const {
#pragma unroll 1
    for (int query = queries.begin; query < queries.end; query += kCore)
      store(own_words(head, query), 0, 0);
  }

  const StoredDs& stored_;
  Range queries_;
  int strip_ = 0;
};

}  // namespace truetile::kernels::sm90
