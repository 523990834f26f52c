// What the host and the MLA kernels agree on.
#pragma once

#include "core/params.hpp"
#include "mla/latent_cache.hpp"
#include "paged/params.hpp"

namespace truetile::kernels {

inline constexpr int kLatentColumns = 512;
inline constexpr int kMlaKeyColumns = kLatentColumns + 64;
inline constexpr int kMlaKeys = 32;  // in a block of the kernels before Blackwell

// In a sparse call each query is a request, whose page table is its list of slots.
struct MlaParams : PagedBaseParams {
  CacheSide cache;
  QueryRows q_nope;
  QueryRows q_pe;
  float scale;
  bool scales_first;   // before the maximum is taken, with which a scale of 0 or less does not
                       // commute
  LatentCache latent;  // the rest is for a sparse call, which has this in place of `cache`
  bool skips_outside;  // slots outside the pool, like -1
  float* maxima;       // of the logits, which are raised; null if not wanted
};

// Strides count bytes.
struct AppendLatentParams : AppendedSlots {
  LatentCache cache;
  const char* rows;
  i64 token_stride;
  i64 column_stride;
  ChunkFormat format;
};

}  // namespace truetile::kernels

namespace truetile::kernels::sm80 {

struct MlaConfig {
  static constexpr int block_keys = kMlaKeys;
  static constexpr int strip_warps = 4;

  Element element = Element::bfloat16;
  bool fp8 = false;
  int strips = 1;  // of 16 rows
  bool sparse = false;
  int loader_warps = 0;  // 0 or 2

  constexpr bool operator==(const MlaConfig&) const = default;
  constexpr PagedTile tile() const { return {strips * kWarpRows, block_keys}; }
  constexpr int threads() const { return (strips * strip_warps + loader_warps) * kWarpThreads; }
  constexpr int shared_bytes() const {
    return bytes_of(element, 2 * block_keys * kMlaKeyColumns) +
           strips * strip_warps * kWarpRows * block_keys * static_cast<int>(sizeof(float)) +
           (sparse ? 2 + strips : 1) * 1024;
  }
};

}  // namespace truetile::kernels::sm80

namespace truetile::kernels::sm90 {

inline constexpr int kHeldQueryColumns = 384;  // in registers

struct MlaConfig {
  static constexpr int warpgroups = 3;
  static constexpr int output_registers = 160;
  static constexpr int scorer_registers = 144;

  Element element = Element::bfloat16;
  bool fp8 = false;
  int stages = 0;
  int cluster_size = 1;
  bool sparse = false;  // whose FP8 caches have scales
  int key_columns = kMlaKeyColumns;

  constexpr bool operator==(const MlaConfig&) const = default;

  constexpr PagedTile tile() const {
    return {cluster_size * kWarpgroupRows, kMlaKeys, cluster_size};
  }
  constexpr Element mma_element() const { return fp8 && !sparse ? Element::float16 : element; }
  static constexpr int producer_registers() { return 48; }
  static constexpr int threads() { return (1 + warpgroups) * kWarpgroupThreads; }
  static constexpr int shared_bytes() { return kMaxSharedBytes; }
};

}  // namespace truetile::kernels::sm90

namespace truetile::kernels::sm100 {

inline constexpr int kMostPieceRows = 64;  // a CTA's keys of a block

struct MlaConfig {
  Element element = Element::bfloat16;

  constexpr bool operator==(const MlaConfig&) const = default;

  static constexpr PagedTile tile() { return {2 * kWarpgroupRows, 2 * kMostPieceRows, 2}; }
  static constexpr int threads() { return 2 * kWarpgroupThreads; }
  static constexpr int shared_bytes() { return 218 * 1024; }
};

}  // namespace truetile::kernels::sm100
