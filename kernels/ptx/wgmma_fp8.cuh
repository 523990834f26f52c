// The same product for e4m3 operands, whose K is 32. It has the same 32 bytes, so tiles of 16-bit
// elements serve, with a pair of codes in each element.
#pragma once

#include "ptx/wgmma.cuh"

namespace truetile::kernels::ptx {

// clang-format off
#define TT_WGMMA(element, types, n, d_list, d_operands, i0, i1, i2, i3, i4, i5, i6)               \
  template <>                                                                                     \
  struct Wgmma<n, element> {                                                                      \
    template <Major kMajorB> requires(kMajorB == Major::k)                                        \
    static TT_DEVICE void run(float (&d)[n / 2], Descriptor a, Descriptor b, bool accumulate) {   \
      asm volatile("{ .reg .pred p; setp.ne.b32 p, " i2 ", 0;"                                    \
                   "  wgmma.mma_async.sync.aligned.m64n" #n "k32.f32" types " {" d_list "}, "     \
                   i0 ", " i1 ", p, 1, 1; }"                                                      \
                   : d_operands                                                                   \
                   : "l"(a.bits()), "l"(b.bits()), "r"(int{accumulate}));                         \
    }                                                                                             \
  };
// clang-format on

TT_FOR_EACH_WGMMA_SHAPE(TT_WGMMA, Element::float8_e4m3, ".e4m3.e4m3")
#undef TT_WGMMA

}  // namespace truetile::kernels::ptx
