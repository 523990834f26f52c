// The dQ kernel that follows a dKdV kernel which has stored its dS (StoredDs). It computes only
//   dQ += dS K
// so the two take five GEMMs, like the fused kernel, and every sum still belongs to one CTA.
// Reading two bytes of dS takes less time than two GEMMs above dim 128, and bounds this kernel.
//
// It runs on sm90_backward_mainloop.cuh with nothing resident. The head pipeline carries K,
// and the value pipeline a square of dS for each consumer. Registers hold only dQ.
#pragma once

#include "attention/sm90_backward_mainloop.cuh"

namespace truetile::kernels::sm90 {

template <BackwardConfig kConfig>
struct BackwardDqFromDs {
  using Mainloop = BackwardMainloop<kConfig>;
  using Consumer = typename Mainloop::Consumer;
  using Gradient = Accumulator<kConfig.head_dim>;
  static_assert(kConfig.block_columns == StoredDs::kSide);

  static TT_DEVICE void start_block(Gradient& dq, const Consumer& consumer) {
    const auto& k = consumer.streamed_head();
    const auto ds = ptx::Descriptor::unswizzled(
        consumer.streamed_value().address() + consumer.warpgroup() * StoredDs::kSquareBytes,
        StoredDs::kCoreSide * StoredDs::kQueryBytes, StoredDs::kCoreBytes);
    ptx::pin(dq.values);
    ptx::wgmma_fence();
#pragma unroll
    for (int key = 0; key < StoredDs::kSide; key += kMmaDepth) {
      ptx::Wgmma<kConfig.head_dim, kConfig.element>::template run<ptx::Major::mn, ptx::Major::mn>(
          dq.values, ds + key / StoredDs::kCoreSide * StoredDs::kCoreBytes,
          descriptor_of(k) + k.offset(key, 0), true);
    }
    ptx::wgmma_commit();
  }

  static TT_DEVICE void work_on_tile(Consumer& consumer) {
    Gradient dq = {};
    Carry<kConfig.head_dim / 2> carry;
    consumer.walk(consumer.rows, [&](auto step) {
      consumer.count_block([&](bool first) { carry.take(dq.values, first); });
      consumer.heads.wait_until_full();
      consumer.values.wait_until_full();
      start_block(dq, consumer);
      wait_mma<0>(dq);
      consumer.heads.release_and_advance();
      consumer.values.release_and_advance();
      consumer.release_residents_after(step, true);
    });
    consumer.write(dq, carry, consumer.params.scale, consumer.params.head_gradient);
  }

  static TT_DEVICE void run(const BackwardParams& params) {
    Mainloop::run(params, [](Consumer& consumer) {
      while (consumer.receive()) work_on_tile(consumer);
    });
  }
};

}  // namespace truetile::kernels::sm90
