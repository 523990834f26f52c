// What the host and the paged attention kernel agree on.
#pragma once

#include "common/paged_work.hpp"
#include "sm90/attention_forward.hpp"

namespace truetile::kernels::sm90 {

struct PagedConfig {
  static constexpr int warpgroups = 2;
  static constexpr int cluster_blocks = 1;

  ForwardConfig forward;  // `alibi` stands for softcap too, which is then chosen at run time
  int fp8_stages = 0;     // in which an e4m3 cache's blocks land; 0 for a 16-bit cache

  constexpr bool operator==(const PagedConfig&) const = default;

  constexpr PagedTile tile() const { return {forward.block_queries(), forward.block_keys}; }
  constexpr bool fp8() const { return fp8_stages > 0; }
  constexpr int producer_warpgroups() const { return fp8() ? 2 : 1; }
  // Copying rows of three panels takes more, and consumers with narrow values can spare it.
  constexpr int producer_registers() const {
    return !fp8() && forward.head_dim > forward.value_dim ? 72 : 56;
  }
  constexpr int threads() const { return (producer_warpgroups() + warpgroups) * kWarpgroupThreads; }

  constexpr int shared_bytes() const {
    constexpr int kRowAddressBytes = 2048;
    return forward.shared_bytes() + kRowAddressBytes +
           fp8_stages * forward.block_keys * (forward.head_dim + forward.value_dim);
  }
};

}  // namespace truetile::kernels::sm90
