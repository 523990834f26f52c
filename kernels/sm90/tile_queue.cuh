// Hands out tile indices to persistent clusters, first come, first served.
#pragma once

#include "ptx/mbarrier.cuh"

namespace truetile::kernels::sm90 {

// How the first block of a cluster tells the second which tile it drew.
struct TileMailbox {
  ptx::Mbarrier delivered;  // used in the second block
  ptx::Mbarrier collected;  // used in the first
  u32 index;

  TT_DEVICE void init() {
    delivered.init(1);
    collected.init(1);
  }
};

// Used by one thread of each block. A cluster starts on the tile with its own number and draws once
// for each tile it works on. That makes `tiles` draws in all, and the last wraps the counter to
// zero for the next launch. `counter` is null when every tile has a cluster of its own.
template <int kBlocks>
class TileQueue {
  static_assert(kBlocks <= 2);

 public:
  TT_DEVICE TileQueue(u32* counter, u32 tiles, TileMailbox& mailbox)
      : counter_(counter), tiles_(tiles), mailbox_(mailbox) {}

  TT_DEVICE u32 first() const { return blockIdx.x / kBlocks; }

  // Starts the round trip to the counter, which next() completes.
  TT_DEVICE void draw() {
    if (counter_ != nullptr && leads()) drawn_ = atomicInc(counter_, tiles_ - 1);
  }

  TT_DEVICE u32 next() {
    if (counter_ == nullptr) return tiles_;
    const u32 index = gridDim.x / kBlocks + drawn_;
    if constexpr (kBlocks == 1) return index;
    parity_ ^= 1;
    return leads() ? send(index) : receive();
  }

 private:
  static TT_DEVICE bool leads() { return kBlocks == 1 || ptx::cluster_rank() == 0; }

  TT_DEVICE u32 send(u32 index) {
    mailbox_.collected.wait(parity_);
    ptx::send_word(ptx::address_in_block(ptx::shared_address(&mailbox_.index), 1), index,
                   ptx::address_in_block(mailbox_.delivered.address(), 1));
    return index;
  }

  TT_DEVICE u32 receive() {
    mailbox_.delivered.arrive_expecting(sizeof(u32));
    mailbox_.delivered.wait(parity_ ^ 1);
    const u32 index = mailbox_.index;
    if (index < tiles_) mailbox_.collected.arrive_in_block(0);
    return index;
  }

  u32* counter_;
  u32 tiles_;
  TileMailbox& mailbox_;
  u32 drawn_ = 0;
  u32 parity_ = 0;
};

}  // namespace truetile::kernels::sm90
