// Head dims above 256 on Hopper, where an SM's registers hold the output of only 64 rows. The two
// CTAs of a cluster take the same rows, and each runs the mainloop of dim 256 on its half of the
// columns. Only S and dP sum over columns, so twin warps swap their partial sums of those. Nothing
// is loaded or multiplied twice.
#pragma once

#include "attention/sm90_params.hpp"
#include "core/fragment.cuh"
#include "ptx/tma.cuh"

namespace truetile::kernels::sm90 {

template <int kParts>
TT_DEVICE int first_own_column() {
  return kParts == 1 ? 0 : ptx::cluster_rank() * kPartColumns;
}

// A work tile whose boxes start at the CTA's own columns.
template <class Tile, int kParts>
struct InOwnColumns : Tile {
  TT_DEVICE ptx::BoxCorner row_corner(int row, int head) const {
    return moved(Tile::row_corner(row, head));
  }
  TT_DEVICE ptx::BoxCorner column_corner(int column, int head) const {
    return moved(Tile::column_corner(column, head));
  }

 private:
  static TT_DEVICE ptx::BoxCorner moved(ptx::BoxCorner corner) {
    corner.column = first_own_column<kParts>();
    return corner;
  }
};

// Lives in shared memory, and has an inbox for each of the eight consumer warps.
template <int kParts, int kColumns>
class PartialScores {
 public:
  TT_DEVICE void init() {
    for (int warp = 0; warp < kWarps; ++warp) {
      full_[warp].init(1);
      empty_[warp].init(1);
    }
  }

  // Adds the twin's sums. Both get the same bits. `parity` starts as 0.
  TT_DEVICE void complete(Accumulator<kColumns>& sums, int warp, u32& parity) {
    const int twin = ptx::cluster_rank() ^ 1;
    const int lane = ptx::fresh_lane();
    float* const own = sums.values;
    const u32 inbox = ptx::address_in_cta(ptx::shared_address(&inboxes_[warp][0][lane]), twin);
    const u32 full = ptx::address_in_cta(full_[warp].address(), twin);
    empty_[warp].wait(parity ^ 1);
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      ptx::send_floats(inbox + i * sizeof(inboxes_[0][0]),
                       {own[4 * i], own[4 * i + 1], own[4 * i + 2], own[4 * i + 3]}, full);
    }
    full_[warp].arrive_expecting(sizeof(inboxes_[0]), lane == 0);
    full_[warp].wait(parity);
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float4 other = inboxes_[warp][i][lane];
      own[4 * i] += other.x;
      own[4 * i + 1] += other.y;
      own[4 * i + 2] += other.z;
      own[4 * i + 3] += other.w;
    }
    ptx::fence_async_proxy();  // or the twin's next sums may overtake these loads
    __syncwarp();
    empty_[warp].arrive_in_cta(twin, lane == 0);
    parity ^= 1;
  }

 private:
  static constexpr int kWarps = 8;
  static constexpr int kQuads = kColumns / 8;

  float4 inboxes_[kWarps][kQuads][kWarpThreads];
  ptx::Mbarrier full_[kWarps];
  ptx::Mbarrier empty_[kWarps];  // the twin's inbox has been read
};

template <int kColumns>
struct PartialScores<1, kColumns> {
  TT_DEVICE void init() {}
  TT_DEVICE void complete(Accumulator<kColumns>&, int, u32&) {}
};

}  // namespace truetile::kernels::sm90
