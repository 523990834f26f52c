// A thread's own asynchronous copies into shared memory.
#pragma once

#include "ptx/warp.cuh"

namespace truetile::kernels::ptx {

// Starts to copy an aligned word to shared memory: its first `bytes`, and zeros for the rest.
TT_DEVICE void copy_word(void* destination, const void* source, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(destination)),
               "l"(source), "r"(bytes)
               : "memory");
}

// The same for 16 bytes, or zeros if they are not `present`. A miss in L2 may fetch a whole line.
template <bool kWholeLine = true>
TT_DEVICE void copy_chunk(u32 destination, const void* source, bool present) {
  if constexpr (kWholeLine) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination),
                 "l"(source), "r"(present ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
                 "r"(present ? 16 : 0)
                 : "memory");
  }
}

TT_DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

TT_DEVICE void prefetch_to_l2(const void* address, int bytes) {
  constexpr int kLineBytes = 128;
#pragma unroll 1
  for (int byte = 0; byte < bytes; byte += kLineBytes)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const u8*>(address) + byte));
}

TT_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

TT_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns once all but this thread's last `kPending` committed groups have landed.
template <int kPending>
TT_DEVICE void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace truetile::kernels::ptx
