// What the host and the MLA kernel agree on.
#pragma once

#include "common/paged_work.hpp"
#include "sm90/block.hpp"

namespace truetile::kernels::sm90 {

inline constexpr int kMlaKeys = 32;            // in a block
inline constexpr int kHeldQueryColumns = 384;  // in registers

struct MlaConfig {
  static constexpr int warpgroups = 3;
  static constexpr int output_registers = 160;
  static constexpr int scorer_registers = 144;

  Element element = Element::bfloat16;
  bool fp8 = false;
  int stages = 0;
  int cluster_blocks = 1;

  constexpr bool operator==(const MlaConfig&) const = default;

  constexpr PagedTile tile() const {
    return {cluster_blocks * kWarpgroupRows, kMlaKeys, cluster_blocks};
  }
  constexpr Element product_element() const { return fp8 ? Element::float16 : element; }
  constexpr int landing_stages() const { return fp8 ? 3 : stages; }
  static constexpr int producer_registers() { return 48; }
  static constexpr int threads() { return (1 + warpgroups) * kWarpgroupThreads; }
  static constexpr int shared_bytes() { return kMaxSharedBytes; }
};

}  // namespace truetile::kernels::sm90
