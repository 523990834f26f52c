// The functions that rewrite.py calls: in place of Blackwell's instructions, and beside those of
// Hopper's that order them or write their operands.
#pragma once

#include "tensor_core.cuh"

namespace emulator {

inline constexpr u32 kPoison = ~0U;  // NaN in every format that has one

inline void lag() {
  constexpr u64 kLagNanoseconds = 200'000;
  if (own_rank() != emulator_control.lagging_rank) return;
  for (const u64 end = now() + kLagNanoseconds; now() < end;) __nanosleep(10'000);
}

// For an instruction that the whole warp executes.
inline Lanes whole_warp() {
  lag();
  __syncwarp();
  return Lanes(~0U);
}

// In alloc and dealloc, a warp of each CTA may wait for the other.
inline void meet_peer(const Lanes& lanes, u32 group) {
  if (group == 1 || !emulator_control.pairs_block) return;
  release(lanes, kMeetingKey);
  __threadfence();
  lanes.once([] {
    const u32 meeting = atomicAdd(&cta().meetings, 1) + 1;
    while (fresh(cta(own_rank() ^ 1).meetings) < meeting && !has_failed())
      require(!is_stuck(), Fault::hang);
  });
  acquire(lanes, kMeetingKey);
}

inline bool is_allocation_size(u32 columns) {
  return columns >= 32 && columns <= kColumns && __popc(columns) == 1;
}

// The first column, or kColumns if there is no room.
inline u32 find_room(u32 columns) {
  for (u32 i = 0; i < kColumns; i += columns) {
    const u32 first = emulator_control.allocates_high ? kColumns - columns - i : i;
    if ((Region{0, 0, first, columns}.units() & cta().allocated) == 0) return first;
  }
  return kColumns;
}

inline void run_queue(const Lanes& lanes) {
  Warp& own = warp();
  for (u32 i = 0; i < own.queued && !lanes.any(has_failed()); ++i) run(lanes, own.queue[i]);
  lanes.once([&] { own.queued = 0; });
}

inline constexpr u32 kNoLane = 32;

// The one lane that `issues` an instruction. The others that reach it with that one help.
inline u32 find_issuer(const Lanes& lanes, bool issues) {
  const u32 issuers = lanes.where(issues);
  if (issuers == 0 || !require(__popc(issuers) == 1, Fault::other_thread)) return kNoLane;
  const u32 lane = __ffs(issuers) - 1;
  lanes.once([&] {
    lag();
    const u32 earlier = atomicCAS(&warp().issuer, 0, lane + 1);
    require(earlier == 0 || earlier == lane + 1, Fault::other_thread, earlier - 1);
  });
  return lanes.any(has_failed()) ? kNoLane : lane;
}

// The thread's first word of a ld or st. With a `half_offset`, the warp takes only 16 lanes, and
// its second half does so that many columns further on.
inline u32 access_rows(const Lanes& lanes, Access access, u32 address, u32 words, u32 half_offset) {
  const bool halves = half_offset != ~0U;
  const u32 lane = lane_of(address);
  const u32 skipped = lane - warp_index() % 4 * 32;
  if (!require(skipped == 0 || (halves && skipped == 16), Fault::outside_lanes, address)) return 0;
  const u32 groups = (halves ? 1 : 3) << lane / 16;
  const u32 column = column_of(address);
  bool valid = access_tmem(lanes, {own_rank(), groups, column, words}, access);
  if (!halves) return valid ? word_at(lane + own_lane(), column) : 0;
  valid &= access_tmem(lanes, {own_rank(), groups, column + half_offset, words}, access);
  return valid ? word_at(lane + own_lane() % 16, column + own_lane() / 16 * half_offset) : 0;
}

inline void finish_wait(const Lanes& lanes, Event event) {
  lanes.once([&] {
    learn(warp().ordered, count(event));
    if (emulator_control.exempts_triton) publish_waits();
  });
}

// Of a TMA box. These fields lie where ptxas puts those of tensormap.replace.
inline u32 box_bytes(u64 tensor_map) {
  const u8* const map = reinterpret_cast<const u8*>(tensor_map);
  constexpr u64 kElementBytes = 0x4428442884421;  // a digit for each type
  u32 bytes = bits(kElementBytes, 4 * bits(map[8] | map[9] << 8, 7, 4), 4);
  require(bytes > 0, Fault::unsupported);
  for (u32 axis = 0; axis < 5; ++axis) bytes *= map[55 + axis] + 1;
  return bytes;
}

// Of the barriers that stand in for the peer's, in the upper half of the reserved shared memory.
inline u32 private_barrier(u32 slot) {
  return own_rank() << kRankShift | kReservedBytes / 2 + 8 * slot;
}

}  // namespace emulator

using namespace emulator;

#define EMULATED extern "C" __device__ __noinline__

EMULATED void emulate_alloc(u32 group, u32 destination, u32 columns) {
  const Lanes lanes = whole_warp();
  Cta& own = cta();
  note_progress();
  const bool allowed = is_allocation_size(columns) && !own.relinquished &&
                       (own.allocations == 0 || columns <= own.last_allocation);
  const u32 first = allowed ? find_room(columns) : kColumns;
  if (require(first < kColumns, Fault::allocation, columns)) {
    const Region region = {own_rank(), kAllGroups, first, columns};
    const Stamp allocation = next_stamp(writes);
    region.for_each_cell(lanes, [&](Cell& cell, u32) { cell = {allocation}; });
    for (u32 i = own_lane(); i < kLanes * columns; i += 32)
      own.tmem[word_at(0, first) + i] = kPoison;
    __threadfence();
    lanes.once([&] {
      learn(warp().seen, count(writes));
      own.allocated |= region.units();
      atomicOr(&own.usable, region.units());
      own.last_allocation = columns;
      atomicAdd(&own.allocations, 1);
    });
  }
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(destination), "r"(first % kColumns) : "memory");
  meet_peer(lanes, group);
}

EMULATED void emulate_dealloc(u32 group, u32 address, u32 columns) {
  const Lanes lanes = whole_warp();
  meet_peer(lanes, group);
  Region region = {own_rank(), kAllGroups, address, columns};
  const bool owned = is_allocation_size(columns) && address < kColumns && address % columns == 0 &&
                     (region.units() & ~cta().allocated) == 0;
  if (!require(owned, Fault::allocation, address)) return;
  for_each_rank(group, [&](u32 rank) {
    require(fresh(cta(rank).allocations) >= cta().allocations, Fault::peer_missing);
    region.rank = rank;
    access_tmem(lanes, region, Access::deallocate);
    atomicAnd(&cta(rank).usable, ~region.units());
  });
  lanes.once([&] { cta().allocated &= ~region.units(); });
}

EMULATED void emulate_relinquish() {
  const Lanes lanes = whole_warp();
  cta().relinquished = 1;
}

EMULATED void emulate_issue(u32 whole, u32 issues, u32 kind, u32 group, u32 a_in_tmem,
                            u32 accumulates, u64 a, u64 b, u32 d, u32 instruction, u32 a_scales,
                            u32 b_scales) {
  const Lanes lanes(whole ? ~0U : __activemask());
  const u32 issuer = find_issuer(lanes, issues);
  if (issuer == kNoLane) return;
  const auto its = [&](auto operand) { return lanes.from(issuer, operand); };
  const Operation op = {Kind{kind}, group,  a_in_tmem,        its(accumulates), its(a),
                        its(b),     its(d), its(instruction), its(a_scales),    its(b_scales)};
  if (!check(lanes, op)) return;
  Warp& own = warp();
  lanes.once([&] {
    note_progress();
    own.queue[own.queued++] = op;
  });
  if (!emulator_control.delays || own.queued == sizeof(own.queue) / sizeof(op)) run_queue(lanes);
}

// `ranks` is 0 without multicast.
EMULATED void emulate_commit(u32 whole, u32 issues, u32 barrier, u32 ranks) {
  const Lanes lanes(whole ? ~0U : __activemask());
  const u32 issuer = find_issuer(lanes, issues);
  if (issuer == kNoLane) return;
  barrier = lanes.from(issuer, barrier);
  ranks = lanes.from(issuer, ranks == 0 ? 1 << rank_of(barrier) : ranks);
  run_queue(lanes);
  lanes.once([] {
    atomicExch(&warp().issuer, 0);
    publish_waits();
    count(commits);
  });
  if (!require(ranks >> cluster_size() == 0, Fault::peer_missing, ranks)) return;
  for (u32 rank = 0; rank < kCtas; ++rank) {
    if ((ranks >> rank & 1) == 0) continue;
    const u32 address = rank << kRankShift | offset_of(barrier);
    release(lanes, address);
    lanes.meet();
    lanes.once([&] {
      learn(clock_of(address), stamp(commits, fresh(warp().counts[commits])));
      __threadfence();
      if (require(!has_exited(rank), Fault::peer_missing) && !has_failed())
        asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(address)
                     : "memory");
    });
  }
}

// These two return where the thread reads or writes its words.
EMULATED u32* emulate_load(u32 address, u32 words, u32 half_offset) {
  const Lanes lanes = whole_warp();
  return cta().tmem + access_rows(lanes, Access::load, address, words, half_offset);
}

EMULATED u32* emulate_store(u32 address, u32 words, u32 half_offset) {
  const Lanes lanes = whole_warp();
  const u32 first = access_rows(lanes, Access::store, address, words, half_offset);
  DelayedStores& delayed = cta().delayed_stores[warp_index() * 32 + own_lane()];
  if (!emulator_control.delays || delayed.count == sizeof(delayed.spans) / sizeof(delayed.spans[0]))
    return cta().tmem + first;
  delayed.spans[delayed.count++] = {first, words};
  return cta().delayed_tmem + first;
}

EMULATED void emulate_wait_for_loads() { finish_wait(whole_warp(), loads); }

EMULATED void emulate_wait_for_stores() {
  const Lanes lanes = whole_warp();
  Cta& own = cta();
  DelayedStores& delayed = own.delayed_stores[warp_index() * 32 + own_lane()];
  for (; delayed.count > 0; --delayed.count) {
    const auto [first, words] = delayed.spans[delayed.count - 1];

#pragma unroll 8
    for (u32 i = first; i < first + word_at(0, words); i += kLanes)
      own.tmem[i] = own.delayed_tmem[i];
  }
  __threadfence();
  finish_wait(lanes, stores);
}

EMULATED void emulate_fence_before() { Lanes().once(publish_waits); }

EMULATED void emulate_fence_after() { merge(Lanes(), warp().ordered, warp().seen); }

// Hopper's TMA signals only a barrier in the destination's CTA. So a pair's copy goes onto a
// private barrier, which this returns, and the thread then forwards its bytes.
EMULATED u32 emulate_pair_copy(u32 destination, u64 tensor_map) {
  lag();
  require(rank_of(destination) == own_rank(), Fault::unsupported, destination);
  u32 slot = 0;
  while (atomicOr(&cta().busy_private_barriers, 1ULL << slot) >> slot & 1) slot = (slot + 1) % 64;
  asm volatile(
      "mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async.shared::cta;"
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(private_barrier(slot)),
      "r"(box_bytes(tensor_map))
      : "memory");
  return private_barrier(slot);
}

EMULATED void emulate_forward(u32 landed, u32 barrier, u64 tensor_map) {
  for (u32 done = 0; !done && require(!is_stuck(), Fault::hang, landed);) {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, "
        "p; }"
        : "=r"(done)
        : "r"(landed)
        : "memory");
  }
  asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(landed) : "memory");
  __threadfence();
  atomicAnd(&cta().busy_private_barriers, ~(1ULL << (landed - private_barrier(0)) / 8));
  if (has_failed() || !require(!has_exited(rank_of(barrier)), Fault::peer_missing)) return;
  asm volatile("mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [%0], %1;" ::"r"(barrier),
               "r"(box_bytes(tensor_map))
               : "memory");
}

// A copy of `bytes`, or of a box if there is a `tensor_map`. `ranks` is 0 without multicast.
EMULATED void observe_copy(u32 destination, u32 barrier, u32 bytes, u64 tensor_map, u32 ranks) {
  const Lanes lanes;
  if (tensor_map != 0) bytes = box_bytes(tensor_map);
  const Stamp copy = count(copies);
  const auto lands = [&](u32 first, u32 its_barrier) {
    write_shared(first, bytes / kChunkBytes, copy);
    learn(clock_of(its_barrier), copy);
  };
  if (ranks == 0) lands(destination, barrier);
  for (u32 rank = 0; rank < kCtas; ++rank) {
    if (ranks >> rank & 1)
      lands(rank << kRankShift | offset_of(destination), rank << kRankShift | offset_of(barrier));
  }
}

// Of at most a chunk, by each of the warp's first `writing_lanes`.
EMULATED void observe_write(u32 address, u32 writing_lanes) {
  const Lanes lanes;
  if (own_lane() < writing_lanes)
    write_shared(address, 1, stamp(fenced_writes, next_stamp(writes).number()));
}

EMULATED void observe_proxy_fence() { fence_proxy(Lanes()); }

EMULATED void observe_arrival(u32 barrier) { release(Lanes(), barrier); }

// Returns whether to arrive. After a fault nothing waits, and an arrival too many would trap.
EMULATED u32 observe_mbarrier_arrival(u32 barrier) {
  release(Lanes(), barrier);
  return !has_failed();
}

EMULATED void observe_passage(u32 barrier) { acquire(Lanes(), barrier); }

EMULATED u32 key_of_named_barrier(u32 id) { return own_rank() << kRankShift | kFirstNamedKey + id; }

EMULATED u32 key_of_cluster_barrier() { return kClusterKey; }

// Returns whether the thread may go on from a try_wait.
EMULATED u32 observe_wait(u32 barrier, u32 complete) {
  if (complete) {
    acquire(Lanes(), barrier);
    return 1;
  }
  require(!is_stuck(), Fault::hang, barrier);
  return __any_sync(__activemask(), has_failed());
}

// The last thread stays for the peer, so that a mistake reaches no shared memory that is gone.
EMULATED void observe_exit() {
  const bool fits = gridDim.y * gridDim.z == 1 && cluster_size() <= kCtas &&
                    blockDim.x <= 32 * kWarps && blockDim.y * blockDim.z == 1;
  if (!fits) emulator_control.fault = Fault::unsupported;  // in place of what that has caused
  __threadfence();
  if (atomicAdd(&cta().exited_threads, 1) + 1 < blockDim.x) return;
  require(fresh(cta().allocated) == 0, Fault::leak);
  while (cluster_size() == 2 && !has_exited(own_rank() ^ 1) && !is_stuck()) {
  }
}
