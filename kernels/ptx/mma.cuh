// A warp's own matrix instruction: D (16 x 8, fp32) += A (16 x 16) * B (16 x 8).
#pragma once

#include "ptx/warp.cuh"

namespace truetile::kernels::ptx {

// `d` are four floats.
template <Element kElement = Element::bfloat16>
TT_DEVICE void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
#define TT_MMA(types)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32" types                      \
      ".f32"                                                             \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                   \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kElement == Element::bfloat16) {
    TT_MMA(".bf16.bf16");
  } else {
    TT_MMA(".f16.f16");
  }
#undef TT_MMA
}

}  // namespace truetile::kernels::ptx
