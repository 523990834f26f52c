// What the host and prepare_cublas_lt.cuh agree on.
#pragma once

#include "common/block_format.hpp"
#include "common/gemm_result.hpp"

namespace truetile::kernels {

inline constexpr int kPrepareCublasLtThreads = 256;
inline constexpr int kSwizzleTileBytes = kSwizzleRows * kSwizzleBlocks;

// cuBLASLt reads each from an address of its own, which is aligned to 16 bytes.
struct CublasLtScalars {
  alignas(16) float alpha;
  alignas(16) float zero;
  alignas(16) float one;
};

struct PrepareCublasLtParams {
  struct Operand {
    BlockMatrix source;
    int rows;
    i64 tiles;  // of the swizzled layout
    u8* scales;
  };

  Operand operands[2];
  int blocks;  // in a row
  GemmResult result;
  u16* bias;  // if the result has one, which is then 16-bit
  CublasLtScalars* scalars;
};

}  // namespace truetile::kernels
