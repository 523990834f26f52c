// Checks the order of accesses with vector clocks, so that a missing wait fails on every run and
// not only on an unlucky one.
//
// Each access leaves a stamp, which names the event that will complete it: an mma's commit, or a
// ld's wait. A warp learns of others' events only through barriers. An access that conflicts with
// an earlier one fails unless its warp knows of that one's event.
//
// Two things are coarser than on the hardware, and can hide a mistake but not invent one: the lanes
// of a warp share what they know, and a barrier also passes on arrivals for its next phase.
#pragma once

#include "state.cuh"

namespace emulator {

inline u32 own_place(Event event) { return (event * kCtas + own_rank()) * kWarps + warp_index(); }

inline Stamp stamp(Event event, u32 number) { return {own_place(event) << 24 | number}; }
inline Stamp next_stamp(Event event) { return stamp(event, fresh(warp().counts[event]) + 1); }
inline Stamp count(Event event) { return stamp(event, atomicAdd(&warp().counts[event], 1) + 1); }

inline void learn(Clock& clock, Stamp event) {
  atomicMax(&clock.counts[event.place()], event.number());
}

inline bool knows(const Clock& clock, Stamp event) {
  return event.bits == 0 || fresh(clock.counts[event.place()]) >= event.number();
}

inline void merge(const Lanes& lanes, u32* into, const u32* from, u32 places) {
#pragma unroll 4
  for (u32 place = 4 * lanes.index(); place < places; place += 4 * lanes.count()) {
    const uint4 four = __ldcg(reinterpret_cast<const uint4*>(from + place));
    const u32 counts[] = {four.x, four.y, four.z, four.w};
    for (u32 i = 0; i < 4; ++i) {
      if (counts[i] > 0) atomicMax(into + place + i, counts[i]);
    }
  }
}

inline void merge(const Lanes& lanes, Clock& into, const Clock& from) {
  merge(lanes, into.counts, from.counts, sizeof(Clock) / sizeof(u32));
}

// An mbarrier's key is its address. Other barriers have keys in the reserved shared memory.
inline constexpr u32 kFirstNamedKey = 1;
inline constexpr u32 kClusterKey = 32;
inline constexpr u32 kMeetingKey = 33;

inline Clock& clock_of(u32 address) {
  Cta& owner = cta(rank_of(address));
  const u32 key = offset_of(address);
  constexpr u32 kSlots = sizeof(owner.barrier_keys) / sizeof(u32);
  for (u32 probe = 0; probe < kSlots; ++probe) {
    const u32 slot = (key / 8 + probe) % kSlots;
    const u32 found = atomicCAS(&owner.barrier_keys[slot], 0, key);
    if (found == 0 || found == key) return owner.barriers[slot];
  }
  require(false, Fault::unsupported, address);
  return owner.barriers[0];
}

// Calls `visit` with each barrier that the lanes name. Most often they all name the same.
inline void for_each_barrier(const Lanes& lanes, u32 address, auto visit) {
  for (bool done = false; lanes.any(!done);) {
    const u32 next = lanes.least(done ? ~0U : address);
    visit(clock_of(next));
    done |= address == next;
  }
}

inline void release(const Lanes& lanes, u32 barrier) {
  lanes.once([] { learn(warp().seen, count(writes)); });
  for_each_barrier(lanes, barrier, [&](Clock& clock) { merge(lanes, clock, warp().seen); });
}

inline void acquire(const Lanes& lanes, u32 barrier) {
  for_each_barrier(lanes, barrier, [&](Clock& clock) { merge(lanes, warp().seen, clock); });
}

// Lets barriers pass on the warp's completed ld and st.
inline void publish_waits() {
  learn(warp().seen, stamp(loads, fresh(warp().counts[loads])));
  learn(warp().seen, stamp(stores, fresh(warp().counts[stores])));
}

// The writes to shared memory that the warp knows of become visible to the tensor cores.
inline void fence_proxy(const Lanes& lanes) {
  constexpr u32 kPlaces = kCtas * kWarps;
  Clock& seen = warp().seen;
  lanes.once([&] { learn(seen, count(writes)); });
  merge(lanes, seen.counts + fenced_writes * kPlaces, seen.counts + writes * kPlaces, kPlaces);
}

enum class Access { load, store, multiply, accumulate, copy, deallocate };

// Of tensor memory. `groups` has a bit for each 16 lanes.
struct Region {
  u32 rank;
  u32 groups;
  u32 first_column;
  u32 columns;

  // A bit for each 32 columns.
  u32 units() const {
    return (2U << (first_column + columns - 1) / 32) - (1U << first_column / 32);
  }

  void for_each_cell(const Lanes& lanes, auto visit) const {
    for (u32 group = 0; group < kLanes / 16; ++group) {
      if ((groups >> group & 1) == 0) continue;
      Cell* const cells = cta(rank).cells[group];
      for (u32 column = lanes.index(); column < columns; column += lanes.count())
        visit(cells[first_column + column], first_column + column);
    }
  }
};

inline constexpr u32 kAllGroups = 0xff;
inline constexpr u32 kCopyWriter = 1;

inline void require_complete(Stamp earlier, Access access, u32 column) {
  const Warp& own = warp();
  if (earlier.bits == 0 || knows(own.ordered, earlier)) return;
  const Event event = earlier.event();
  require(knows(own.seen, earlier),
          event == commits  ? Fault::mma_in_flight
          : event == loads  ? Fault::load_in_flight
          : event == stores ? Fault::store_in_flight
                            : Fault::before_allocation,
          column);
  require(event == writes || access == Access::deallocate || emulator_control.exempts_triton,
          Fault::no_after_fence, column);
}

// `writer` tells an mma's accumulator and shape from others. False if the region is not allocated.
inline bool access_tmem(const Lanes& lanes, Region region, Access access, u32 writer = 0) {
  const bool allocated = region.first_column + region.columns <= kColumns &&
                         (region.units() & ~fresh(cta(region.rank).usable)) == 0;
  if (!require(allocated || access == Access::deallocate, Fault::outside_allocation,
               region.first_column))
    return false;

  const bool by_mma = access == Access::multiply || access == Access::accumulate;
  const bool copies_freely = access == Access::copy && emulator_control.exempts_triton;
  const Stamp own = next_stamp(access == Access::load    ? loads
                               : access == Access::store ? stores
                                                         : commits);
  const u32 own_pipeline = own_place(commits);
  Stamp checked = {};  // neighbours mostly have the same stamps
  region.for_each_cell(lanes, [&](Cell& cell, u32 column) {
    const auto require_after = [&](Stamp earlier, bool pipelined = false) {
      if (earlier.bits == 0 || earlier.bits == checked.bits) return;
      if (pipelined && earlier.place() == own_pipeline) return;
      require_complete(checked = earlier, access, column);
    };
    const Cell last = cell;
    require_after(last.written, copies_freely || (by_mma && last.writer == kCopyWriter) ||
                                    (access == Access::accumulate && last.writer == writer));
    if (access == Access::load) {
      cell.loaded[warp_index() / 4] = own;
    } else if (access == Access::multiply) {
      cell.multiplied = own;
    } else {
      require_after(last.multiplied, by_mma || copies_freely);
      for (const Stamp load : last.loaded) require_after(load);
      if (access != Access::deallocate) cell = {own, writer};
    }
  });
  return true;
}

inline Chunk& chunk_at(u32 address) {
  return cta(rank_of(address)).chunks[offset_of(address) % kSharedBytes / kChunkBytes];
}

// Chunks are read several at a time, since one thread goes through a whole TMA box.
inline void write_shared(u32 address, u32 count, Stamp write) {
  constexpr u32 kAtOnce = 16;
  Chunk* const chunks = &chunk_at(address);
  Stamp known = {};
  for (u32 first = 0; first < count; first += kAtOnce) {
    Stamp reads[kAtOnce];
#pragma unroll
    for (u32 i = 0; i < kAtOnce; ++i) reads[i] = chunks[min(first + i, count - 1)].multiplied;
#pragma unroll
    for (u32 i = 0; i < kAtOnce; ++i) {
      if (reads[i].bits != known.bits)
        require(knows(warp().seen, known = reads[i]), Fault::operand_overwritten, address);
      chunks[min(first + i, count - 1)].written = write;
    }
  }
}

// By the tensor cores.
inline void read_shared(u32 address, Stamp read) {
  Chunk& chunk = chunk_at(address);
  if (const Stamp write = chunk.written; !knows(warp().seen, write)) {
    require(write.event() != copies, Fault::copy_in_flight, address);
    require(emulator_control.exempts_triton, Fault::no_proxy_fence, address);
  }
  chunk.multiplied = read;
}

}  // namespace emulator
