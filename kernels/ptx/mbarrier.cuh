// A barrier in shared memory that counts arrivals and the bytes of asynchronous copies.
#pragma once

#include "ptx/grid.cuh"

namespace truetile::kernels::ptx {

class Mbarrier {
 public:
  TT_DEVICE u32 address() const { return shared_address(this); }

  TT_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  // The condition is a predicate, not a branch, so the warp stays converged.
  TT_DEVICE void arrive(bool condition = true) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
            address()),
        "r"(int{condition})
        : "memory");
  }

  TT_DEVICE void arrive_in_cta(int rank, bool condition = true) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::
            "r"(address_in_cta(address(), rank)),
        "r"(int{condition})
        : "memory");
  }

  TT_DEVICE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  TT_DEVICE void arrive_expecting(u32 bytes, bool condition) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %2, 0;"
        "  @p mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1; }" ::"r"(address()),
        "r"(bytes), "r"(int{condition})
        : "memory");
  }

  // Arrives once this thread's calls of copy_word() have landed.
  TT_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  // Keeps the phase from completing until then, but does not count as an arrival.
  TT_DEVICE void expect_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Returns once the phase of this parity is complete. A new barrier counts parity 1 as complete.
  TT_DEVICE void wait(u32 parity) {
#ifdef TRUETILE_TRAP_ON_HANG
    poll_until([&] { return try_wait(parity); });
#elif __CUDA_ARCH__ >= 1000
    // No such GPU has run these kernels, so a wait traps once it has seen 16 ticks of 2^32 ns. That
    // is about a minute, in which any time that the process was suspended counts as one tick.
    asm volatile(
        "{ .reg .pred p; .reg .u32 ticks, last, now;"
        "  mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra done;"
        "  mov.u32 ticks, 0; mov.u32 last, 0;"
        "  retry: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra done;"
        "  mov.u32 now, %%globaltimer_hi; setp.ne.u32 p, now, last; @p add.u32 ticks, ticks, 1;"
        "  mov.u32 last, now; setp.le.u32 p, ticks, 16; @p bra retry; trap;"
        "  done: }" ::"r"(address()),
        "r"(parity)
        : "memory");
#else
    asm volatile(
        "{ .reg .pred p; retry: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
        "  @!p bra retry; }" ::"r"(address()),
        "r"(parity)
        : "memory");
#endif
  }

 private:
  TT_DEVICE bool try_wait(u32 parity) {
    u32 done;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
        "  selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(address()), "r"(parity)
        : "memory");
    return done;
  }

  u64 state_;
};

// Makes new barriers visible to the TMA unit and to the rest of the cluster.
TT_DEVICE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

}  // namespace truetile::kernels::ptx
