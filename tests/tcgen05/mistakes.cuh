// A matrix product for Blackwell that keeps every rule, but for the one that it is told to break.
// GROUP is the cta_group, as a string.
//
// In each of two rounds, four warps put A in tensor memory and B in shared memory, a fifth adds
// their product to D, and the four write D.
#pragma once

#include "core/sm100_descriptors.hpp"

using namespace truetile::kernels;
using namespace sm100;

// test_rules.py reads these names.
enum class Mistake : u32 {
  none,
  overwrites_a_by_mma,  // which is allowed
  allocates_48,
  allocates_more_than_before,
  allocates_after_relinquishing,
  deallocates_other_columns,
  deallocates_before_the_peer_allocates,
  deallocates_early,
  leaks,
  loads_past_the_allocation,
  loads_another_warps_lanes,
  guesses_the_address,
  commits_in_another_lane,
  skips_commit,
  skips_wait_for_mma,
  skips_wait_for_store,
  skips_wait_for_load,
  skips_before_fence,
  skips_after_fence,
  skips_proxy_fence,
  overwrites_b,
  changes_shape_in_flight,
  overwrites_scales,
};

#define TCGEN05(instruction) "tcgen05." instruction ".cta_group::" GROUP

inline constexpr u32 kGroup = GROUP[0] - '0';
inline constexpr u32 kRows = 128;  // of a CTA
inline constexpr u32 kN = 32;
inline constexpr u32 kColumns = 128;
inline constexpr u32 kColumnOfA = 32;
inline constexpr u32 kColumnOfScales = 64;

struct Shared {
  uint4 b[kRows / 8][2][8];  // core matrices, with room to stand in for other operands
  u64 ready;
  u64 done;
  u32 tmem;
};

inline u32 address_of(const void* shared) { return __cvta_generic_to_shared(shared); }

inline void sync_group() {
  kGroup == 2 ? [] {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }()
              : __syncthreads();
}

inline void wait(u64& barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred p; retry: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], %1;"
      "  @!p bra retry; }" ::"r"(address_of(&barrier)),
      "r"(parity)
      : "memory");
}

class Program {
 public:
  Program(Shared& shared, Mistake mistake) : shared_(shared), mistake_(mistake) {}

  void run(const uint4* a, const uint4* b, float* d) {
    if (makes(Mistake::deallocates_before_the_peer_allocates)) return allocate_and_leave();
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], %2; mbarrier.init.shared::cta.b64 [%1], 1;" ::"r"(
              address_of(&shared_.ready)),
          "r"(address_of(&shared_.done)), "r"(kGroup * kRows)
          : "memory");
    }
    if (makes(Mistake::guesses_the_address)) sync_group();
    if (is_issuer()) set_up();
    if (!makes(Mistake::guesses_the_address)) {
      sync_group();
      tmem_ = shared_.tmem;
    }
    for (u32 round = 0; round < 2; ++round) {
      if (!is_issuer()) {
        supply(a + 2 * (round * kGroup * kRows + row()), b + 2 * round * kN);
        collect(round, d + kN * (round * kGroup * kRows + row()));
      } else if (blockIdx.x == 0) {
        issue(round);
      }
    }
    fence_before();
    if (!makes(Mistake::deallocates_early)) sync_group();
    if (is_issuer() && !makes(Mistake::leaks))
      deallocate(makes(Mistake::deallocates_other_columns) ? tmem_ ^ kColumns : tmem_);
  }

 private:
  bool makes(Mistake mistake) const { return mistake_ == mistake; }
  static bool is_issuer() { return threadIdx.x >= kRows; }
  static u32 row() { return blockIdx.x * kRows + threadIdx.x; }
  u32 own_lanes() const { return tmem_ + (threadIdx.x / 32 * 32 << 16); }

  void fence_before() const {
    if (!makes(Mistake::skips_before_fence))
      asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
  }

  void fence_after() const {
    if (!makes(Mistake::skips_after_fence))
      asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
  }

  void allocate(u32 columns) {
    asm volatile(
        TCGEN05("alloc") ".sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(address_of(&shared_.tmem)),
        "r"(columns)
        : "memory");
  }

  static void deallocate(u32 address) {
    asm volatile(TCGEN05("dealloc") ".sync.aligned.b32 %0, %1;" ::"r"(address), "r"(kColumns)
                 : "memory");
  }

  void set_up() {
    if (makes(Mistake::allocates_more_than_before)) allocate(kColumns / 2);
    allocate(makes(Mistake::allocates_48) ? 48 : kColumns);
    asm volatile(TCGEN05("relinquish_alloc_permit") ".sync.aligned;" ::: "memory");
    if (makes(Mistake::allocates_after_relinquishing)) allocate(kColumns);
  }

  void allocate_and_leave() {
    if (!is_issuer()) return;
    for (u32 i = 0; i < 100 * blockIdx.x; ++i) __nanosleep(1'000'000);
    allocate(kColumns);
    __syncwarp();
    deallocate(shared_.tmem);
  }

  void supply(const uint4* a, const uint4* b) {
    if (const u32 own = threadIdx.x / 2; own < kN / kGroup)
      shared_.b[own / 8][threadIdx.x % 2][own % 8] = b[blockIdx.x * kN + threadIdx.x];
    if (!makes(Mistake::skips_proxy_fence)) asm volatile("fence.proxy.async;" ::: "memory");
    asm volatile(
        "tcgen05.st.sync.aligned.32x32b.x8.b32 [%0], {%1, %2, %3, %4, %5, %6, %7, %8};" ::"r"(
            own_lanes() + kColumnOfA),
        "r"(a[0].x), "r"(a[0].y), "r"(a[0].z), "r"(a[0].w), "r"(a[1].x), "r"(a[1].y), "r"(a[1].z),
        "r"(a[1].w)
        : "memory");
    if (!makes(Mistake::skips_wait_for_store))
      asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory");
    fence_before();
    asm volatile(
        "{ .reg .b32 first; mapa.shared::cluster.u32 first, %0, 0;"
        "  mbarrier.arrive.release.cluster.shared::cluster.b64 _, [first]; }" ::"r"(
            address_of(&shared_.ready))
        : "memory");
  }

  void collect(u32 round, float* d) {
    if (!makes(Mistake::skips_wait_for_mma)) wait(shared_.done, round);
    fence_after();
    u32 address = own_lanes();
    if (makes(Mistake::loads_past_the_allocation)) address += kColumns - 1;
    if (makes(Mistake::loads_another_warps_lanes)) address ^= 32 << 16;
    for (u32 column = 0; column < kN; column += 2) {
      float pair[2];
      asm volatile("tcgen05.ld.sync.aligned.32x32b.x2.b32 {%0, %1}, [%2];"
                   : "=f"(pair[0]), "=f"(pair[1])
                   : "r"(address + column)
                   : "memory");
      if (!makes(Mistake::skips_wait_for_load))
        asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
      d[column] = pair[0];
      d[column + 1] = pair[1];
    }
  }

  u64 descriptor_of_b() const {
    const SharedTile tile = {Major::k, 16, sizeof(shared_.b[0]), sizeof(shared_.b[0][0])};
    return tile.descriptor(address_of(shared_.b));
  }

  void multiply(u32 column, u32 n, bool accumulates) const {
    const Instruction instruction = {kGroup * kRows, n, {Element::bfloat16}, {Element::bfloat16}};
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0;" TCGEN05(
                     "mma") ".kind::f16 [%0], [%1], %2, %3, p; }" ::"r"(tmem_ + column),
                 "r"(tmem_ + kColumnOfA), "l"(descriptor_of_b()), "r"(instruction.descriptor()),
                 "r"(u32{accumulates})
                 : "memory");
  }

  void copy_scales() const {
    asm volatile(TCGEN05("cp") ".32x128b.warpx4 [%0], %1;" ::"r"(tmem_ + kColumnOfScales),
                 "l"(descriptor_of_b())
                 : "memory");
  }

  // Into the columns of A, with operands that mean nothing.
  void multiply_scaled() const {
    const Instruction instruction = {
        kGroup * kRows, kN, {Element::float8_e4m3}, {Element::float8_e4m3}, Scale::ue8m0};
    copy_scales();
    asm volatile("{ .reg .pred p; setp.ne.b32 p, 0, 0;" TCGEN05("mma") ".kind::mxf8f6f4.block_scale.block32"
                 " [%0], %1, %1, %2, [%3], [%3], p; }" ::"r"(tmem_ + kColumnOfA),
                 "l"(descriptor_of_b()), "r"(instruction.descriptor()), "r"(tmem_ + kColumnOfScales)
                 : "memory");
  }

  void issue(u32 round) {
    const u32 lane = threadIdx.x % 32;
    wait(shared_.ready, round);
    fence_after();
    if (lane == 0) {
      multiply(0, kN, round > 0);
      if (makes(Mistake::changes_shape_in_flight)) multiply(0, kN / 2, true);
      if (makes(Mistake::overwrites_b)) shared_.b[0][0][0] = {};
      if (makes(Mistake::overwrites_a_by_mma) || makes(Mistake::overwrites_scales))
        multiply_scaled();
      if (makes(Mistake::overwrites_scales)) copy_scales();
    }
    __syncwarp();
    if (lane == makes(Mistake::commits_in_another_lane) && !makes(Mistake::skips_commit)) {
      asm volatile(
          TCGEN05(
              "commit") ".mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;" ::
              "r"(address_of(&shared_.done)),
          "h"(static_cast<unsigned short>((1 << kGroup) - 1))
          : "memory");
    }
    __syncwarp();
  }

  Shared& shared_;
  Mistake mistake_;
  u32 tmem_ = 0;
};

extern "C" __global__ void __launch_bounds__(kRows + 32) __cluster_dims__(kGroup, 1, 1)
    product(const uint4* a, const uint4* b, float* d, Mistake mistake) {
  __shared__ __align__(128) Shared shared;
  Program(shared, mistake).run(a, b, d);
}
