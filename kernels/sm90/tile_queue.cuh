// Hands out tile indices to persistent clusters, first come, first served.
#pragma once

#include "ptx/mbarrier.cuh"

namespace truetile::kernels::sm90 {

// Used by one thread of each block, and kept in shared memory to spare that thread's registers.
//
// A cluster starts on the tile with its own number and draws once for each tile it works on. That
// makes `tiles` draws in all, and the last wraps the counter to zero for the next launch. `counter`
// is null when every tile has a cluster of its own.
template <int kBlocks>
class TileQueue {
  static_assert(kBlocks <= 2);

 public:
  TT_DEVICE void init() {
    delivered_.init(1);
    collected_.init(1);
    parity_ = 0;
  }

  TT_DEVICE u32 tiles() const { return tiles_; }

  TT_DEVICE u32 first(u32 tiles) {
    tiles_ = tiles;
    return blockIdx.x / kBlocks;
  }

  // Starts the round trip to the counter, which next() completes.
  TT_DEVICE u32 draw(u32* counter) const {
    if (counter == nullptr) return tiles_;
    return leads() ? atomicInc(counter, tiles_ - 1) : 0;
  }

  TT_DEVICE u32 next(u32 drawn) {
    const u32 index = (kBlocks == 1 ? gridDim.x : ptx::cluster_count()) + drawn;
    if constexpr (kBlocks == 1) return index;
    parity_ ^= 1;
    return leads() ? send(index) : receive();
  }

 private:
  static TT_DEVICE bool leads() { return kBlocks == 1 || ptx::cluster_rank() == 0; }

  // The first block of a cluster tells the second which tile it drew.
  TT_DEVICE u32 send(u32 index) {
    collected_.wait(parity_);
    ptx::send_word(ptx::address_in_block(ptx::shared_address(&letter_), 1), index,
                   ptx::address_in_block(delivered_.address(), 1));
    return index;
  }

  TT_DEVICE u32 receive() {
    delivered_.arrive_expecting(sizeof(u32));
    delivered_.wait(parity_ ^ 1);
    const u32 index = letter_;
    if (index < tiles_) collected_.arrive_in_block(0);
    return index;
  }

  ptx::Mbarrier delivered_;  // used in the second block
  ptx::Mbarrier collected_;  // used in the first
  u32 letter_;
  u32 parity_;
  u32 tiles_;
};

}  // namespace truetile::kernels::sm90
