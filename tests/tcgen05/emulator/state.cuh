// What the emulator keeps of a CTA. It lies in global memory, since kernels may take all of the
// shared memory. The host clears it before each launch.
#pragma once

namespace emulator {

using u8 = unsigned char;
using u32 = unsigned;
using u64 = unsigned long long;

inline constexpr u32 kCtas = 2;    // in a cluster
inline constexpr u32 kWarps = 16;  // in a CTA
inline constexpr u32 kLanes = 128;
inline constexpr u32 kColumns = 512;
inline constexpr u32 kChunkBytes = 16;
inline constexpr u32 kReservedBytes = 1024;  // of shared memory, before the kernel's own
inline constexpr u32 kSharedBytes = 228 * 1024;
inline constexpr u32 kRankShift = 24;  // in a shared address

// machine.py reads these names.
enum class Fault : u32 {
  none,
  unsupported,         // Blackwell may allow it, but the emulator does not model it
  hang,                // a barrier's phase never completes
  allocation,          // its size or place, or after relinquishing
  leak,                // a CTA exits with columns
  outside_allocation,  // in either CTA of a pair
  outside_lanes,       // of the warp
  before_allocation,   // no barrier lies between an allocation and this use
  peer_missing,        // it has exited, or has yet to allocate
  descriptor,
  other_thread,         // than the one whose mma and cp are not committed yet
  mma_in_flight,        // no commit's barrier has shown that an mma or cp is complete
  load_in_flight,       // no wait::ld, before-fence and barrier
  store_in_flight,      // no wait::st, before-fence and barrier
  no_after_fence,       // between a barrier and this instruction
  no_proxy_fence,       // between a write to shared memory and the mma or cp that reads it
  copy_in_flight,       // TMA may not have written an operand yet
  operand_overwritten,  // in shared memory, while an mma or cp may still read it
};

// The host sets the first six, and reads the others.
struct Control {
  u32 delays;          // mma and cp until their commit, and st until its wait
  u32 lagging_rank;    // kCtas for none
  u32 pairs_block;     // in alloc and dealloc, until both CTAs are there
  u32 allocates_high;  // from the last columns down
  u32 exempts_triton;  // which has no tcgen05.fence, nor a proxy fence after cp.async, and copies
                       // over scales that an mma still reads
  u32 patience_ms;
  Fault fault;  // the first
  u32 cta;
  u32 thread;
  u32 detail;
};

// What a warp does that others must wait for. Each kind is counted.
enum Event : u32 { commits, loads, stores, writes, fenced_writes, copies, kEvents };

// How many events of each kind and warp are known to be complete.
struct alignas(16) Clock {
  u32 counts[kEvents * kCtas * kWarps];
};

// One event, as its place in a Clock and its number. Zero is before all.
struct Stamp {
  u32 bits;

  u32 place() const { return bits >> 24; }
  u32 number() const { return bits & 0xffffff; }
  Event event() const { return static_cast<Event>(place() / (kCtas * kWarps)); }
};

enum class Kind : u32 { copy, f16, f8f6f4, mxf8f6f4, mxf4, mxf4_block16 };

// A tcgen05.mma, or a tcgen05.cp from `b` to `d`.
struct Operation {
  Kind kind;
  u32 group;
  u32 a_in_tmem;
  u32 accumulates;
  u64 a;
  u64 b;
  u32 d;
  u32 instruction;
  u32 a_scales;
  u32 b_scales;
};

struct Warp {
  Clock seen;     // through barriers
  Clock ordered;  // as of the last after-fence
  u32 counts[kEvents];
  u32 issuer;  // one more than the lane whose operations are not committed yet
  u32 queued;
  Operation queue[128];
};

// The last accesses to 16 lanes of a column.
struct alignas(32) Cell {
  Stamp written;
  u32 writer;  // which operations may follow one another without waiting
  Stamp multiplied;
  Stamp loaded[kWarps / 4];
};

// The same for a chunk of shared memory.
struct Chunk {
  Stamp written;
  Stamp multiplied;
};

struct DelayedStores {
  u32 count;
  struct {
    u32 first;
    u32 words;
  } spans[15];
};

// Where tensor memory keeps a word. The lanes of a warp then read adjacent ones.
inline u32 word_at(u32 lane, u32 column) { return column * kLanes + lane; }

struct Cta {
  alignas(16) u32 tmem[kLanes * kColumns];
  u32 delayed_tmem[kLanes * kColumns];
  DelayedStores delayed_stores[kWarps * 32];
  alignas(16) float a[kLanes][64];  // the decoded operands of one mma
  alignas(16) float b[256][64];
  u32 tensor_core_is_busy;

  Cell cells[kLanes / 16][kColumns];
  Chunk chunks[kSharedBytes / kChunkBytes];
  Warp warps[kWarps];
  u32 barrier_keys[256];
  Clock barriers[256];
  u64 busy_private_barriers;

  u32 allocated;  // a bit for each 32 columns
  u32 usable;     // until either CTA of a pair deallocates them
  u32 allocations;
  u32 last_allocation;
  u32 relinquished;
  u32 meetings;  // with the peer, in alloc or dealloc
  u32 exited_threads;
  u64 last_progress;  // of the cluster, in nanoseconds
};

}  // namespace emulator

extern "C" {
__device__ emulator::Control emulator_control;
__device__ unsigned long long emulator_cta_bytes = sizeof(emulator::Cta);
__constant__ emulator::Cta* emulator_ctas;  // one more than the grid has
}

namespace emulator {

#define EMULATOR_REGISTER(name, type, constraint, suffix, special)       \
  inline type name() {                                                   \
    type value;                                                          \
    asm volatile("mov." suffix " %0, " special ";" : constraint(value)); \
    return value;                                                        \
  }
EMULATOR_REGISTER(own_rank, u32, "=r", "u32", "%%cluster_ctarank")
EMULATOR_REGISTER(cluster_size, u32, "=r", "u32", "%%cluster_nctarank")
EMULATOR_REGISTER(own_shared_bytes, u32, "=r", "u32", "%%total_smem_size")
EMULATOR_REGISTER(now, u64, "=l", "u64", "%%globaltimer")
#undef EMULATOR_REGISTER

// Reads what another thread may be writing.
template <class T>
T fresh(const T& value) {
  return *static_cast<const volatile T*>(&value);
}

inline u32 own_lane() { return threadIdx.x % 32; }
inline u32 warp_index() { return threadIdx.x / 32 % kWarps; }
inline Cta& cta(u32 rank = own_rank()) {
  return emulator_ctas[blockIdx.x - own_rank() + rank % kCtas];
}
inline Warp& warp() { return cta().warps[warp_index()]; }
inline u32 rank_of(u32 address) { return address >> kRankShift; }
inline u32 offset_of(u32 address) { return address % (1 << kRankShift); }

inline bool has_failed() { return fresh(emulator_control.fault) != Fault::none; }

// After a fault the kernel runs to its end, and no barrier holds it up. A trap would lose the
// context.
inline bool require(bool holds, Fault fault, u32 detail = 0) {
  Control& control = emulator_control;
  if (!holds &&
      atomicCAS(reinterpret_cast<u32*>(&control.fault), 0, static_cast<u32>(fault)) == 0) {
    control.cta = blockIdx.x;
    control.thread = threadIdx.x;
    control.detail = detail;
  }
  return holds;
}

inline void note_progress() { atomicMax(&cta(0).last_progress, now()); }

inline bool is_stuck() {
  __nanosleep(1000);
  if (fresh(cta(0).last_progress) == 0) note_progress();
  const u64 deadline = fresh(cta(0).last_progress) + emulator_control.patience_ms * 1000000ULL;
  return now() > deadline;
}

inline bool has_exited(u32 rank) { return fresh(cta(rank).exited_threads) == blockDim.x; }

// The lanes of a warp that have reached an instruction together. They see all that was written
// before, and leave together once their own writes can be seen.
class Lanes {
 public:
  Lanes() : Lanes(__activemask()) {}
  explicit Lanes(u32 mask) : mask_(mask) { __threadfence(); }

  ~Lanes() { meet(); }

  void meet() const {
    __threadfence();
    __syncwarp(mask_);
  }

  u32 index() const { return __popc(mask_ & ((1U << own_lane()) - 1)); }
  u32 count() const { return __popc(mask_); }
  bool any(bool condition) const { return __any_sync(mask_, condition); }
  u32 where(bool condition) const { return __ballot_sync(mask_, condition); }
  auto from(u32 lane, auto value) const { return __shfl_sync(mask_, value, lane); }
  u32 least(u32 value) const { return __reduce_min_sync(mask_, value); }

  // In one lane. The others then see what it wrote.
  void once(auto work) const {
    __syncwarp(mask_);
    if (index() == 0) work();
    meet();
  }

 private:
  u32 mask_;
};

}  // namespace emulator
