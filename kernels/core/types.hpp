// Vocabulary shared by host and device. NVRTC has no standard headers, so none is used here.
#pragma once

namespace truetile::kernels {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

inline constexpr int kWarpThreads = 32;
inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWarpRows = 16;       // accumulator rows that one warp holds
inline constexpr int kWarpgroupRows = 64;  // the M of every wgmma

// What a CTA may have on sm_86, sm_89 and sm_120.
inline constexpr int kPortableSharedBytes = 99 * 1024;

// Matrix instructions in one part of a long sum: see long_sum.cuh.
inline constexpr u32 kPartSteps = 1024;

// Adding an integer below 2^22 to this float adds it to its bits.
inline constexpr float kIntegerBias = 0x1.8p23F;

inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;

enum class Element : int {
  float16,
  bfloat16,
  float32,
  float8_e4m3,
  float8_e5m2,
  float8_e8m0,
  float4_e2m1,
  int8
};

constexpr int bits_of(Element element) {
  if (element == Element::float32) return 32;
  if (element == Element::float16 || element == Element::bfloat16) return 16;
  return element == Element::float4_e2m1 ? 4 : 8;
}

template <class Count = int>
constexpr Count bytes_of(Element element, Count count = 1) {
  return bits_of(element) < 8 ? count / (8 / bits_of(element)) : count * (bits_of(element) / 8);
}

// The driver's opaque description of a tensor for the TMA unit.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// A packed tensor is addressed through a sliding view, whose "batch" b is this many rows that end
// at the tensor's row b.
inline constexpr int kSlidingRows = 1 << 30;

// One float per (batch, head), such as sinks and ALiBi slopes. Absent when `data` is null.
struct HeadTable {
  const void* data = nullptr;
  i64 batch_stride = 0;
  i64 head_stride = 0;
  Element element = Element::float32;
};

// value = stored * constant * table[sequence, KV head], where the table is 1 if it is absent.
struct HeadScale {
  float constant = 1;
  HeadTable table = {};
};

// A vector of 32-bit or 64-bit integers, such as the offsets of packed sequences.
struct IndexTable {
  const void* data = nullptr;
  i64 stride = 1;
  bool wide = false;

  constexpr i64 operator[](i64 index) const {
    return wide ? static_cast<const i64*>(data)[index * stride]
                : static_cast<const int*>(data)[index * stride];
  }
};

template <bool kFirst, class First, class Second>
struct conditional {
  using type = First;
};

template <class First, class Second>
struct conditional<false, First, Second> {
  using type = Second;
};

template <bool kFirst, class First, class Second>
using conditional_t = typename conditional<kFirst, First, Second>::type;

template <bool kFirst, class First, class Second>
constexpr conditional_t<kFirst, First, Second>& choose(First& first, Second& second) {
  if constexpr (kFirst) {
    return first;
  } else {
    return second;
  }
}

template <class T>
constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

// These two compare as int. They hide CUDA's ::min and ::max, which other types must ask for.
template <class T>
concept Integer32 = sizeof(T) <= 4 && requires(T value) { value % 2; };
constexpr int min(Integer32 auto a, Integer32 auto b) { return int(a) < int(b) ? a : b; }
constexpr int max(Integer32 auto a, Integer32 auto b) { return int(a) > int(b) ? a : b; }
constexpr int clamp(int value, int low, int high) { return min(max(value, low), high); }

inline constexpr float kLargestFloat = 0x1.fffffep127F;

// The denominator of a softmax, sum * 2^power. An LSE would lose the sum beside a huge power.
struct alignas(8) Denominator {
  float power;
  float sum;

  // Powers that have overflowed then tie.
  constexpr Denominator finite() const {
    return {power > kLargestFloat    ? kLargestFloat
            : power > -kLargestFloat ? power
                                     : -kLargestFloat,
            sum};
  }
};

// Divides numbers below 2^31 by a multiplication.
struct FastDivmod {
  u32 value;
  u32 shift = 0;
  u32 multiplier;

  constexpr explicit FastDivmod(u32 value) : value(value) {
    while (u64{1} << shift < value) ++shift;
    multiplier = static_cast<u32>(ceil_div<u64>(u64{1} << (31 + shift), value));
  }

  constexpr u32 divide(u32 number) const {
    return static_cast<u32>(static_cast<u64>(2 * number) * multiplier >> 32) >> shift;
  }
};

// A tile in shared memory is stored as panels, whose rows are one swizzle span. The last panel may
// be partly unused.
constexpr int swizzle_bytes(int row_bytes) { return row_bytes % 128 == 64 ? 64 : 128; }
constexpr int panel_columns(int columns) { return swizzle_bytes(2 * columns) / 2; }  // of 16 bits
constexpr int stored_columns(int columns) { return round_up(columns, panel_columns(columns)); }

}  // namespace truetile::kernels
