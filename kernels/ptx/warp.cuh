// Instructions of a warp or a CTA: shuffles, named barriers, loads and stores, and mma.sync.
#pragma once

#include "core/types.hpp"

#define TT_DEVICE __device__ __forceinline__
#define TT_INLINE __attribute__((always_inline))  // for a large lambda with wgmmas in it

namespace truetile::kernels::ptx {

inline constexpr u32 kAllLanes = 0xffffffff;

TT_DEVICE int lane() { return threadIdx.x % kWarpThreads; }

// The same, read anew each time. Addresses made from it are not lifted out of a loop, where they
// would hold registers that the accumulators need.
TT_DEVICE int fresh_lane() {
  int index;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(index));
  return index;
}

TT_DEVICE u32 fresh_thread() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// Tells the compiler that all lanes hold the same value, which may then live in a uniform register.
TT_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Makes the compiler hold a value in a register here, and forget how it was worked out.
TT_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
TT_DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
TT_DEVICE void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
TT_DEVICE void pin(const u8*& global) {
  asm volatile("" : "+l"(global)::"memory");
  __builtin_assume(__isGlobal(global));
}

template <class T>
TT_DEVICE T exchange(T value, int lane_mask) {
  return __shfl_xor_sync(kAllLanes, value, lane_mask);
}

// Over each group of `kLanes` neighbours, all of which get the result.
template <int kLanes>
TT_DEVICE float sum_lanes(float value) {
#pragma unroll
  for (int mask = 1; mask < kLanes; mask *= 2) value += exchange(value, mask);
  return value;
}

template <int kLanes>
TT_DEVICE float max_lanes(float value) {
#pragma unroll
  for (int mask = 1; mask < kLanes; mask *= 2) value = fmaxf(value, exchange(value, mask));
  return value;
}

TT_DEVICE int warp_sum(int value) { return __reduce_add_sync(kAllLanes, value); }
TT_DEVICE u32 warp_max(u32 value) { return __reduce_max_sync(kAllLanes, value); }

// Zero in the lanes that have none so far below them.
template <class T>
TT_DEVICE T from_lower_lane(T value, int distance) {
  const T received = __shfl_up_sync(kAllLanes, value, distance);
  return lane() >= distance ? received : 0;
}

// Over this lane and those below it.
template <class T>
TT_DEVICE T sum_so_far(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2)
    value += from_lower_lane(value, distance);
  return value;
}

template <class T>
TT_DEVICE T from_lane(T value, int source) {
  return __shfl_sync(kAllLanes, value, source);
}

TT_DEVICE u32 from_quad_lane(u32 value, int source) {
  return __shfl_sync(kAllLanes, value, source, 4);
}

TT_DEVICE u32 lanes_where(bool predicate) { return __ballot_sync(kAllLanes, predicate); }

TT_DEVICE bool any_lane(bool predicate) { return __any_sync(kAllLanes, predicate); }

// True in one lane of a converged warp, the same one every time. That lane must not wait alone.
TT_DEVICE bool elect_one() {
#if __CUDA_ARCH__ >= 900
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
#else
  return lane() == 0;
#endif
}

// Ends all lanes but one, for a role that waits. Lanes that only skipped the role would run on
// when it first waits, and could overwrite the uniform registers that a TMA copy has yet to read.
TT_DEVICE void keep_one_lane() {
  if (!elect_one()) asm volatile("exit;");
}

TT_DEVICE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

template <int kRegisters>
TT_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
TT_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

TT_DEVICE void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

TT_DEVICE void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Four 8x8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8.
TT_DEVICE void load_matrices(u32 (&matrices)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(address)
               : "memory");
}

TT_DEVICE void load_matrices_transposed(u32 (&matrices)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(address)
               : "memory");
}

TT_DEVICE void store_matrices(u32 address, const u32 (&matrices)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
               : "memory");
}

TT_DEVICE void store_matrices_transposed(u32 address, const u32 (&matrices)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
      "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
      : "memory");
}

// A float2 or a float4 of global memory. The compiler keeps such loads in their order.
template <class Floats>
TT_DEVICE Floats load_in_order(const void* address) {
  Floats values;
  if constexpr (sizeof(Floats) == sizeof(float2)) {
    asm volatile("ld.relaxed.gpu.global.v2.f32 {%0, %1}, [%2];"
                 : "=f"(values.x), "=f"(values.y)
                 : "l"(address));
  } else {
    asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(values.x), "=f"(values.y), "=f"(values.z), "=f"(values.w)
                 : "l"(address));
  }
  return values;
}

TT_DEVICE u32 load_half(u32 address) {
  u32 half;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(half) : "r"(address) : "memory");
  return half;
}

TT_DEVICE void load_four_words(u32* words, u32 address) {
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

TT_DEVICE void store_four_words(u32 address, const u32 (&words)[4]) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

TT_DEVICE void store_word(u32 address, u32 word) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

// A variable that is reached through these two stays in the thread's local memory.
TT_DEVICE float4 load_local(const float4& variable) {
  float4 values;
  asm volatile("ld.local.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(values.x), "=f"(values.y), "=f"(values.z), "=f"(values.w)
               : "l"(__cvta_generic_to_local(&variable)));
  return values;
}

TT_DEVICE void store_local(float4& variable, float4 values) {
  asm volatile("st.local.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_local(&variable)),
               "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w));
}

// Atomically for each of the four, in global memory. It needs sm_90.
TT_DEVICE void add_floats(float* sums, float4 values) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums), "f"(values.x),
               "f"(values.y), "f"(values.z), "f"(values.w));
}

// To global memory that the caches need not keep.
TT_DEVICE void store_once(void* destination, u32 word, bool condition) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.cs.b32 [%0], %1; }" ::"l"(destination),
      "r"(word), "r"(int{condition}));
}

// To global memory. The condition is a predicate, not a branch.
TT_DEVICE void store_float(float* destination, float value, bool condition) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.f32 [%0], %1; }" ::"l"(destination),
      "f"(value), "r"(int{condition}));
}

TT_DEVICE void store_pair(u32 address, float first, float second) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(first), "f"(second)
               : "memory");
}

// A warp's own matrix instruction: D (16 x 8, fp32) += A (16 x 16) * B (16 x 8). `d` are four
// floats.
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
