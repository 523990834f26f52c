// Asynchronous copies. Elements outside a tensor read as zero and are not written.
#pragma once

#include "ptx/copy.cuh"
#include "ptx/mbarrier.cuh"

namespace truetile::kernels::ptx {

// The corner of a box in a (batch, row, head, column) tensor. Maps have a fifth axis, on which
// every box is at kSlidingRows: see runtime/tensor_map.cpp.
struct BoxCorner {
  int column;
  int row;
  int head;
  int batch;
};

TT_DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Into the L2 cache.
TT_DEVICE void tma_prefetch(const TensorMap& map, BoxCorner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
               "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(kSlidingRows));
}

TT_DEVICE void tma_load(u32 destination, const TensorMap& map, BoxCorner at, Mbarrier& loaded) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %7}], [%6];" ::"r"(destination),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(loaded.address()),
      "r"(kSlidingRows)
      : "memory");
}

// Into this CTA, but counted on the barrier of the pair's first. It needs sm_100.
TT_DEVICE void tma_load_for_pair(u32 destination, const TensorMap& map, BoxCorner at,
                                 Mbarrier& loaded) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.cta_group::2"
      " [%0], [%1, {%2, %3, %4, %5, %7}], [%6];" ::"r"(destination),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch),
      "r"(address_in_cta(loaded.address(), 0)), "r"(kSlidingRows)
      : "memory");
}

// How readily the L2 cache gives up what a load brings in.
struct EvictionPolicy {
  u64 bits;

  explicit TT_DEVICE EvictionPolicy(bool read_once) {
    u64 first;
    u64 normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
    bits = read_once ? first : normal;
  }

  static TT_DEVICE EvictionPolicy last() {
    EvictionPolicy policy(false);
    asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy.bits));
    return policy;
  }
};

TT_DEVICE void tma_load(u32 destination, const TensorMap& map, BoxCorner at, Mbarrier& loaded,
                        EvictionPolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %7}], [%6], %8;" ::"r"(destination),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(loaded.address()),
      "r"(kSlidingRows), "l"(policy.bits)
      : "memory");
}

// Writes the box to the same place in each of the cluster's CTAs, and counts it in each.
template <int kClusterSize>
TT_DEVICE void tma_multicast(u32 destination, const TensorMap& map, BoxCorner at,
                             Mbarrier& loaded) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5, %8}], [%6], %7;" ::"r"(destination),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(loaded.address()),
      "h"(static_cast<u16>((1 << kClusterSize) - 1)), "r"(kSlidingRows)
      : "memory");
}

template <int kClusterSize>
TT_DEVICE void tma_multicast(u32 destination, const TensorMap& map, BoxCorner at, Mbarrier& loaded,
                             EvictionPolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4, %5, %8}], [%6], %7, %9;" ::"r"(
          destination),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(loaded.address()),
      "h"(static_cast<u16>((1 << kClusterSize) - 1)), "r"(kSlidingRows), "l"(policy.bits)
      : "memory");
}

TT_DEVICE void tma_store(const TensorMap& map, BoxCorner at, u32 source) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group"
      " [%0, {%1, %2, %3, %4, %6}], [%5];" ::"l"(&map),
      "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(source), "r"(kSlidingRows)
      : "memory");
}

TT_DEVICE void bulk_load(u32 destination, const void* source, u32 bytes, Mbarrier& loaded,
                         EvictionPolicy policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(destination),
      "l"(source), "r"(bytes), "r"(loaded.address()), "l"(policy.bits)
      : "memory");
}

TT_DEVICE void bulk_store(void* destination, u32 source, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(destination),
               "r"(source), "r"(bytes)
               : "memory");
}

// Adds the box to the tensor, atomically for each element. It is waited for like a store.
TT_DEVICE void tma_add(const TensorMap& map, BoxCorner at, u32 source) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.5d.global.shared::cta.add.bulk_group"
      " [%0, {%1, %2, %3, %4, %6}], [%5];" ::"l"(&map),
      "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(source), "r"(kSlidingRows)
      : "memory");
}

TT_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once all but this thread's last `kPending` committed groups have read their shared
// memory.
template <int kPending>
TT_DEVICE void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Orders the shared-memory accesses that this thread has made or seen before those of the TMA unit
// or the tensor cores. Reads need it too: TMA can overwrite what an earlier load has yet to fetch.
TT_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The condition is a predicate: a branch between MMAs could serialise them.
TT_DEVICE void fence_async_proxy(bool condition) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p fence.proxy.async.shared::cta; }" ::"r"(
                   int{condition})
               : "memory");
}

// The same for global memory.
TT_DEVICE void fence_async_proxy_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

}  // namespace truetile::kernels::ptx
