// Instructions that reach beyond the CTA: its cluster, its grid, and the grids before and after it.
#pragma once

#include "ptx/warp.cuh"

namespace truetile::kernels::ptx {

TT_DEVICE int cluster_rank() {
  int rank;
  asm volatile("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

TT_DEVICE u32 cluster_index() {
  u32 index;
  asm volatile("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

TT_DEVICE u32 cluster_count() {
  u32 count;
  asm volatile("mov.u32 %0, %%nclusterid.x;" : "=r"(count));
  return count;
}

TT_DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Publishes no writes, and so waits for none. Threads that have exited count as arrived.
TT_DEVICE void cluster_sync_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// The same shared-memory location in another CTA of the cluster.
TT_DEVICE u32 address_in_cta(u32 address, int rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Writes a word to another CTA and counts its four bytes on a barrier there.
TT_DEVICE void send_word(u32 address, u32 value, u32 barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
          address),
      "r"(value), "r"(barrier)
      : "memory");
}

TT_DEVICE void send_four_words(u32 address, const u32* words, u32 barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(address),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(barrier)
      : "memory");
}

TT_DEVICE void send_floats(u32 address, float4 values, u32 barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(address),
      "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(barrier)
      : "memory");
}

// Counts down a word in global memory, and publishes the writes that this thread has made or seen.
TT_DEVICE void count_down(u32* counter, u32 amount) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(-amount) : "memory");
}

TT_DEVICE u32 load_acquire(const u32* counter) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

TT_DEVICE void poll_until(auto done) {
#ifdef TRUETILE_TRAP_ON_HANG
  constexpr i64 kPatienceCycles = 1LL << 32;
  for (const i64 start = clock64(); !done();) {
    if (clock64() - start > kPatienceCycles) __trap();
  }
#else
  constexpr u32 kPauseNanoseconds = 500;
  while (!done()) __nanosleep(kPauseNanoseconds);
#endif
}

TT_DEVICE void wait_for_zero(const u32* counter) {
  poll_until([&] { return load_acquire(counter) == 0; });
}

// A kernel launched to overlap its predecessor may touch global memory only after this.
// Code for an architecture before sm_90 is never launched so.
TT_DEVICE void wait_for_previous_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

TT_DEVICE void let_next_grid_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace truetile::kernels::ptx
