// Blackwell's tensor cores, and the tensor memory in which they keep their sums. An address there
// is a lane times 2^16 plus a column. `kGroup` is the number of CTAs that work together.
//
// A whole, converged warp calls each of these. Where one thread must issue the instruction it is
// elected here, which lets the operands stay in uniform registers.
#pragma once

#include "ptx/mbarrier.cuh"

#define TT_ELECT "{ .reg .pred elected, adds; elect.sync _|elected, 0xffffffff;"

namespace truetile::kernels::ptx {

inline constexpr u32 kTmemColumns = 512;

// Takes all columns, for good. Their address is written to `result` in shared memory.
template <int kGroup>
TT_DEVICE void allocate_tmem(u32& result) {
  asm volatile(
      "tcgen05.alloc.cta_group::%2.sync.aligned.shared::cta.b32 [%0], %1;"
      "tcgen05.relinquish_alloc_permit.cta_group::%2.sync.aligned;" ::"r"(shared_address(&result)),
      "r"(kTmemColumns), "n"(kGroup)
      : "memory");
}

template <int kGroup>
TT_DEVICE void free_tmem(u32 address) {
  asm volatile("tcgen05.dealloc.cta_group::%2.sync.aligned.b32 %0, %1;" ::"r"(address),
               "r"(kTmemColumns), "n"(kGroup)
               : "memory");
}

// D = A B, or D += A B, over 16 elements of 16 bits. `a` and `b` describe shared memory.
template <int kGroup>
TT_DEVICE void tmem_mma(u32 d, u64 a, u64 b, u32 instruction, bool adds) {
  asm volatile(TT_ELECT
               "setp.ne.b32 adds, %4, 0;"
               "@elected tcgen05.mma.cta_group::%5.kind::f16 [%0], %1, %2, %3, adds; }" ::"r"(d),
               "l"(a), "l"(b), "r"(instruction), "r"(int{adds}), "n"(kGroup)
               : "memory");
}

// The same with A in tensor memory.
template <int kGroup>
TT_DEVICE void tmem_mma(u32 d, u32 a, u64 b, u32 instruction, bool adds) {
  asm volatile(TT_ELECT
               "setp.ne.b32 adds, %4, 0;"
               "@elected tcgen05.mma.cta_group::%5.kind::f16 [%0], [%1], %2, %3, adds; }" ::"r"(d),
               "r"(a), "l"(b), "r"(instruction), "r"(int{adds}), "n"(kGroup)
               : "memory");
}

// The same over 32 bytes of narrow elements, whose scales are in tensor memory.
template <int kGroup, int kElementBits, int kBlock>
TT_DEVICE void tmem_mma_scaled(u32 d, u64 a, u64 b, u32 instruction, u32 a_scales, u32 b_scales,
                               bool adds) {
#define TT_MMA(kind)                                                                           \
  asm volatile(TT_ELECT                                                                        \
               "setp.ne.b32 adds, %6, 0;"                                                      \
               "@elected tcgen05.mma.cta_group::%7.kind::" kind                                \
               ".block_scale.block%8 [%0], %1, %2, %3, [%4], [%5], adds; }" ::"r"(d),          \
               "l"(a), "l"(b), "r"(instruction), "r"(a_scales), "r"(b_scales), "r"(int{adds}), \
               "n"(kGroup), "n"(kBlock)                                                        \
               : "memory")
  if constexpr (kElementBits == 8) {
    TT_MMA("mxf8f6f4");
  } else if constexpr (kBlock == 32) {
    TT_MMA("mxf4");
  } else {
    TT_MMA("mxf4nvf4");
  }
#undef TT_MMA
}

// A swizzled tile of scales, into four columns. The MMAs that follow need not wait for it.
template <int kGroup>
TT_DEVICE void copy_scales(u32 destination, u64 source) {
  asm volatile(TT_ELECT
               "@elected tcgen05.cp.cta_group::%2.32x128b.warpx4 [%0], %1; }" ::"r"(destination),
               "l"(source), "n"(kGroup)
               : "memory");
}

// Arrives, in every CTA of the group, once the warp's MMAs and copies so far are complete.
template <int kGroup>
TT_DEVICE void commit(Mbarrier& done) {
  if constexpr (kGroup == 1) {
    asm volatile(TT_ELECT
                 "@elected tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64"
                 " [%0]; }" ::"r"(done.address())
                 : "memory");
  } else {
    asm volatile(TT_ELECT
                 "@elected tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster"
                 ".multicast::cluster.b64 [%0], %1; }" ::"r"(done.address()),
                 "h"(u16{3})
                 : "memory");
  }
}

#undef TT_ELECT

#define TT_FOUR(constraint, array, i) \
  constraint(array[i]), constraint(array[i + 1]), constraint(array[i + 2]), constraint(array[i + 3])
#define TT_SIXTEEN(constraint, array, i)                            \
  TT_FOUR(constraint, array, i), TT_FOUR(constraint, array, i + 4), \
      TT_FOUR(constraint, array, i + 8), TT_FOUR(constraint, array, i + 12)

// Starts to read 32 columns. Each thread takes one lane, and warp w reaches those from 32 (w % 4).
TT_DEVICE void load_tmem(float (&values)[32], u32 address) {
  asm volatile(
      "tcgen05.ld.sync.aligned.32x32b.x32.b32 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11,"
      " %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29,"
      " %30, %31}, [%32];"
      : TT_SIXTEEN("=f", values, 0), TT_SIXTEEN("=f", values, 16)
      : "r"(address)
      : "memory");
}

// Starts to write 16 columns.
TT_DEVICE void store_tmem(u32 address, const u32 (&words)[16]) {
  asm volatile(
      "tcgen05.st.sync.aligned.32x32b.x16.b32 [%16], {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10,"
      " %11, %12, %13, %14, %15};" ::TT_SIXTEEN("r", words, 0),
      "r"(address)
      : "memory");
}

#undef TT_SIXTEEN
#undef TT_FOUR

TT_DEVICE void wait_for_tmem_loads() {
  asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
}
TT_DEVICE void wait_for_tmem_stores() {
  asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory");
}

// A barrier orders these instructions only if it stands between the two fences.
TT_DEVICE void fence_tmem_before() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}
TT_DEVICE void fence_tmem_after() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

}  // namespace truetile::kernels::ptx
