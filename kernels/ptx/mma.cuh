// A warp's own matrix instruction: D (16 x 8, fp32) += A (16 x 16) * B (16 x 8), in bfloat16.
#pragma once

#include "ptx/warp.cuh"

namespace truetile::kernels::ptx {

TT_DEVICE void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

}  // namespace truetile::kernels::ptx
