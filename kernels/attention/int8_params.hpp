// What the host and the kernels of to_int8.cuh and sm90_int8.cuh agree on.
#pragma once

#include "core/params.hpp"

namespace truetile::kernels {

inline constexpr int kInt8RowLanes = 4;
inline constexpr int kMeanThreads = 1024;
inline constexpr int kMostInt8Dim = 256;

struct alignas(8) QueryScale {
  float scale;
  float dot_with_mean;
};

struct Int8Scales {
  RowTable<QueryScale> queries;
  RowTable<float> keys;  // four for each block: one for the columns of each lane % 4
};

struct KeyMeanParams {
  StridedRows k;
  Element element;
  int keys;
  u32 kv_heads;
  float* means;  // (batch, kv_heads, kMostInt8Dim)
};

struct ToInt8Config {
  Element element = Element::bfloat16;
  int dim = 0;
  int block_keys = 0;

  constexpr bool operator==(const ToInt8Config&) const = default;
  constexpr int threads() const { return kInt8RowLanes * block_keys; }
};

// The queries or the keys. A CTA takes a block of rows, and adjacent CTAs take adjacent heads.
struct Int8Side {
  StridedRows source;
  Strided<u8> codes;
  int rows;
  u32 heads;
  u32 blocks;  // of a head
};

struct ToInt8Params {
  Int8Side sides[2];  // the keys have the first CTAs
  u32 key_ctas;
  const float* means;
  Int8Scales scales;
};

}  // namespace truetile::kernels
