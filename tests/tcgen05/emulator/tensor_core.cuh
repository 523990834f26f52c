// tcgen05.mma and tcgen05.cp, decoded from their descriptors and carried out by the lanes that
// reach them together. Sums are float32 and rounded to nearest, where the hardware's rounding is
// not documented, so only inputs whose sums are exact give the hardware's bits.
#pragma once

#include "ordering.cuh"

namespace emulator {

inline u32 bits(u64 word, u32 first, u32 count) { return word >> first & (1ULL << count) - 1; }

inline u32 lane_of(u32 tmem_address) { return tmem_address >> 16; }
inline u32 column_of(u32 tmem_address) { return tmem_address & 0xffff; }

enum class Element { f16, bf16, e4m3, e5m2, e2m1, invalid };

inline u32 bits_of(Element element) {
  return element == Element::e2m1 ? 4 : element <= Element::bf16 ? 16 : 8;
}

inline float value_of(Element element, u32 code) {
  if (element == Element::bf16) return __uint_as_float(code << 16);
  if (element == Element::e2m1) {
    const float magnitude = bits(0xc8643210, 4 * (code & 7), 4) * 0.5F;
    return code & 8 ? -magnitude : magnitude;
  }
  u32 half = element == Element::e5m2 ? code << 8 : code;
  if (element == Element::e4m3)
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(half) : "h"(static_cast<unsigned short>(code)));
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<unsigned short>(half)));
  return value;
}

// An operand in the shared memory of one CTA. Its rows lie along M or N.
struct SharedMatrix {
  const Lanes& lanes;  // which share its chunks
  u64 descriptor;
  u32 rank;
  u32 rows;
  u32 row_bytes;  // along K
  u32 element_bits;
  bool mn_major;

  // Calls `visit(address, row, k)` for each chunk, with the place of its first element.
  void for_each_chunk(auto visit) const {
    const u32 start = bits(descriptor, 0, 14) * 16;
    const u32 leading = bits(descriptor, 16, 14) * 16;
    const u32 stride = bits(descriptor, 32, 14) * 16;
    const u32 mode = bits(descriptor, 61, 3);
    const u32 width = mode == 0 ? 16 : 256 >> mode / 2;
    const u32 line_chunks = mn_major ? rows * element_bits / 128 : row_bytes / kChunkBytes;
    for (u32 i = lanes.index(); i < rows * row_bytes / kChunkBytes; i += lanes.count()) {
      const u32 line = i / line_chunks;
      const u32 bytes = i % line_chunks * kChunkBytes;
      u32 offset = start + line % 8 * width;
      if (mode == 0) {
        offset += mn_major ? bytes / 16 * stride + line / 8 * leading
                           : bytes / 16 * leading + line / 8 * stride;
      } else {
        offset += line / 8 * stride + (mn_major ? bytes / width * leading + bytes % width : bytes);
      }
      offset ^= (offset >> 7 & (width / 16 - 1)) << 4;
      const u32 along = bytes * 8 / element_bits;
      visit(rank << kRankShift | offset, mn_major ? along : line, mn_major ? line : along);
    }
  }

  bool check(Stamp read) const {
    constexpr u64 kFields = 0xe0003fff3fff3fff;
    constexpr u64 kVersion = 1ULL << 46;
    constexpr u64 kSwizzleBase = 7ULL << 49;  // which Triton also sets where there is no swizzle
    const u32 mode = bits(descriptor, 61, 3);
    const u64 others = descriptor & ~kFields & ~(mode == 0 ? kSwizzleBase : 0);
    bool valid = require(bits(others, 49, 4) == 0, Fault::unsupported, descriptor >> 32) &&
                 require(others == kVersion && mode % 2 == 0, Fault::descriptor, descriptor >> 32);
    const u32 size = own_shared_bytes();
    for_each_chunk([&](u32 address, u32, u32) {
      valid =
          valid && require(offset_of(address) - kReservedBytes < size, Fault::descriptor, address);
      if (valid) read_shared(address, read);
    });
    return valid;
  }

  // Calls `visit(row, k, code)` for each element.
  void for_each_code(auto visit) const {
    for_each_chunk([&](u32 address, u32 row, u32 k) {
      u64 halves[2];
      asm volatile("ld.shared::cluster.v2.u64 {%0, %1}, [%2];"
                   : "=l"(halves[0]), "=l"(halves[1])
                   : "r"(address)
                   : "memory");
      for (u32 i = 0, bit = 0; bit < 128; ++i, bit += element_bits) {
        visit(mn_major ? row + i : row, mn_major ? k : k + i,
              bits(bit < 64 ? halves[0] : halves[1], bit % 64, element_bits));
      }
    });
  }
};

// One CTA's part of a tcgen05.cp: 32 rows of four columns, repeated in each quarter of the lanes.
struct Copy {
  const Lanes& lanes;
  const Operation& op;
  u32 rank;

  SharedMatrix source() const { return {lanes, op.b, rank, 32, 16, 32, false}; }

  bool check() const {
    return require(lane_of(op.d) == 0, Fault::outside_lanes, op.d) &&
           source().check(next_stamp(commits)) &&
           access_tmem(lanes, {rank, kAllGroups, column_of(op.d), 4}, Access::copy, kCopyWriter);
  }

  void run() const {
    source().for_each_code([&](u32 row, u32 column, u32 word) {
      for (u32 lane = row; lane < kLanes; lane += 32)
        cta(rank).tmem[word_at(lane, column_of(op.d) + column)] = word;
    });
  }
};

// One CTA's part of a tcgen05.mma.
class Mma {
 public:
  Mma(const Lanes& lanes, const Operation& op, u32 rank) : lanes_(lanes), op_(op), rank_(rank) {}

  bool check() const {
    if (!require(is_valid(), Fault::descriptor, op_.instruction)) return false;
    if (!require(is_modelled(), Fault::unsupported, op_.instruction)) return false;
    const u32 lane = lane_of(op_.d);
    const bool on_its_lanes = (lane == 0 || (lane == 16 && is_interleaved())) &&
                              (!op_.a_in_tmem || lane_of(op_.a) == lane) &&
                              lane_of(op_.a_scales | op_.b_scales) == 0;
    if (!require(on_its_lanes, Fault::outside_lanes, op_.d)) return false;

    const Stamp read = next_stamp(commits);
    const u32 groups = is_interleaved() ? 0x55 << lane / 16 : kAllGroups;
    const auto reads = [&](u32 address, u32 columns) {
      return access_tmem(lanes_, {rank_, groups, column_of(address), columns}, Access::multiply);
    };
    const u32 writer = m() << 20 | n() << 10 | column_of(op_.d) << 1 | lane / 16;
    return (op_.a_in_tmem ? reads(op_.a, kDepthBytes / 4) : a().check(read)) &&
           b(rank_).check(read) &&
           (!is_scaled() || (reads(op_.a_scales, 4) && reads(op_.b_scales, (n() + 31) / 32))) &&
           access_tmem(lanes_, {rank_, groups, column_of(op_.d), n() / halves()},
                       Access::accumulate, writer);
  }

  void run() const {
    decode_a();
    decode_b();
    lanes_.meet();
    if (depth() == 16) multiply<16>();
    if (depth() == 32) multiply<32>();
    if (depth() == 64) multiply<64>();
  }

 private:
  static constexpr u32 kDepthBytes = 32;

  u32 field(u32 first, u32 count = 1) const { return bits(op_.instruction, first, count); }
  u32 m() const { return field(24, 5) * 16; }
  u32 n() const { return field(17, 6) * 8; }
  u32 rows() const { return m() / op_.group; }
  u32 depth() const { return kDepthBytes * 8 / bits_of(element(0)); }
  u32 block() const { return op_.kind == Kind::mxf4_block16 ? 16 : 32; }
  bool is_scaled() const { return op_.kind >= Kind::mxf8f6f4; }
  bool is_fp4() const { return op_.kind >= Kind::mxf4; }

  // These four are of A for side 0, and of B for side 1.
  Element element(u32 side) const {
    const u32 code = field(7 + 3 * side, 3);
    if (is_fp4()) return code == 1 ? Element::e2m1 : Element::invalid;
    if (code > 1) return Element::invalid;
    return static_cast<Element>(op_.kind == Kind::f16 ? code : 2 + code);
  }
  float sign(u32 side) const { return field(13 + side) ? -1 : 1; }
  bool is_mn_major(u32 side) const { return field(15 + side); }
  u32 scale_byte(u32 side) const { return field(side == 0 ? 29 : 4, 2); }

  // 64 rows take every other 16 lanes of a single CTA. In a pair, each half of N has 64 lanes.
  bool is_interleaved() const { return op_.group == 1 && rows() == 64; }
  u32 halves() const { return op_.group == 2 && rows() == 64 ? 2 : 1; }
  u32 lane(u32 row, u32 half) const {
    return is_interleaved() ? row / 16 * 32 + row % 16 + lane_of(op_.d) : row + 64 * half;
  }

  bool is_valid() const {
    const u32 reserved = is_scaled() ? 0x40 : 0xe0800040;
    const u32 step = 8 * op_.group * (bits_of(element(1)) == 8 && is_mn_major(1) ? 2 : 1);
    const u32 scales_in_row = is_fp4() ? 64 / block() : 1;
    return (op_.instruction & reserved) == 0 && (m() == 64 * op_.group || m() == 128 * op_.group) &&
           !(is_scaled() && m() == 64) && n() > 0 && n() <= 256 && n() % step == 0 &&
           !(is_fp4() && (is_mn_major(0) || is_mn_major(1))) &&
           !(op_.a_in_tmem && is_mn_major(0)) &&
           (!is_scaled() || ((scale_byte(0) | scale_byte(1)) % scales_in_row == 0 &&
                             (field(23) || op_.kind == Kind::mxf4_block16)));
  }

  // Not: sparsity, sums in float16, TF32, six-bit or padded four-bit elements, or K = 96.
  bool is_modelled() const {
    return field(0, 4) == 0 && element(0) != Element::invalid && element(1) != Element::invalid &&
           (is_scaled() ? field(31) == 0 && halves() == 1 : field(4, 2) == 1);
  }

  SharedMatrix a() const {
    return {lanes_, op_.a, rank_, rows(), kDepthBytes, bits_of(element(0)), is_mn_major(0)};
  }
  SharedMatrix b(u32 rank) const {
    return {lanes_, op_.b, rank, n() / op_.group, kDepthBytes, bits_of(element(1)), is_mn_major(1)};
  }

  u32& tmem(u32 lane, u32 address, u32 column) const {
    return cta(rank_).tmem[word_at(lane, column_of(address) + column)];
  }

  // A row of A takes its scale from its own quarter of the lanes, and one of B from the first.
  float decode(u32 side, u32 row, u32 k, u32 code) const {
    const float value = sign(side) * value_of(element(side), code);
    if (!is_scaled()) return value;
    const u32 word =
        side == 0 ? tmem(row, op_.a_scales, row / 32) : tmem(row % 32, op_.b_scales, row / 32);
    const u32 scale = bits(word, 8 * (scale_byte(side) + k / block()), 8);
    if (!field(23)) return value * value_of(Element::e4m3, scale & 0x7f);
    return value * __uint_as_float(scale == 0xff ? 0x7fffffff : scale == 0 ? 1 << 22 : scale << 23);
  }

  void decode_a() const {
    for (u32 half = 0; half < halves(); ++half) {
      const auto keep = [&, values = cta().a](u32 row, u32 k, u32 code) {
        values[lane(row, half)][k] = decode(0, row, k, code);
      };
      if (!op_.a_in_tmem) {
        a().for_each_code(keep);
        continue;
      }
      const u32 width = bits_of(element(0));
      for (u32 row = lanes_.index(); row < rows(); row += lanes_.count()) {
        u32 words[kDepthBytes / 4];
        for (u32 i = 0; i < kDepthBytes / 4; ++i) words[i] = tmem(lane(row, half), op_.a, i);
        for (u32 k = 0; k < depth(); ++k)
          keep(row, k, bits(words[k * width / 32], k * width % 32, width));
      }
    }
  }

  // Each CTA of a pair supplies half of B's rows.
  void decode_b() const {
    for (u32 part = 0; part < op_.group; ++part) {
      const SharedMatrix source = b(op_.group == 2 ? part : rank_);
      source.for_each_code([&, values = cta().b](u32 row, u32 k, u32 code) {
        row += part * source.rows;
        values[row][k] = decode(1, row, k, code);
      });
    }
  }

  template <u32 kDepth>
  void multiply() const {
    constexpr u32 kAtOnce = 8;
    const Cta& own = cta();
    const u32 columns = n() / halves();
    for (u32 index = lanes_.index(); index < halves() * rows(); index += lanes_.count()) {
      const u32 half = index / rows();
      const u32 its_lane = lane(index % rows(), half);
      float* const sums = reinterpret_cast<float*>(&tmem(its_lane, op_.d, 0));
      float4 row[kDepth / 4];
#pragma unroll
      for (u32 k = 0; k < kDepth; k += 4)
        row[k / 4] = reinterpret_cast<const float4&>(own.a[its_lane][k]);
      for (u32 first = 0; first < columns; first += kAtOnce) {
        float some[kAtOnce];
#pragma unroll
        for (u32 i = 0; i < kAtOnce; ++i)
          some[i] = op_.accumulates ? sums[word_at(0, first + i)] : 0;
#pragma unroll
        for (u32 k = 0; k < kDepth; k += 4) {
          const float4 left = row[k / 4];
#pragma unroll
          for (u32 i = 0; i < kAtOnce; ++i) {
            const auto right =
                reinterpret_cast<const float4&>(own.b[half * columns + first + i][k]);
            some[i] += left.x * right.x + left.y * right.y + left.z * right.z + left.w * right.w;
          }
        }
#pragma unroll
        for (u32 i = 0; i < kAtOnce; ++i) sums[word_at(0, first + i)] = some[i];
      }
    }
  }

  const Lanes& lanes_;
  const Operation& op_;
  u32 rank_;
};

// Calls `visit` with the rank of each CTA that an instruction of this cta_group works on.
inline void for_each_rank(u32 group, auto visit) {
  for (u32 i = 0; i < group; ++i) visit(group == 2 ? i : own_rank());
}

inline bool check(const Lanes& lanes, const Operation& op) {
  bool valid = true;
  for_each_rank(op.group, [&](u32 rank) {
    valid = valid && require(rank < cluster_size() && !has_exited(rank), Fault::peer_missing) &&
            (op.kind == Kind::copy ? Copy{lanes, op, rank}.check() : Mma(lanes, op, rank).check());
  });
  return !lanes.any(!valid);
}

__noinline__ inline void run(const Lanes& lanes, Operation op) {
  lanes.once([] {
    while (atomicExch(&cta().tensor_core_is_busy, 1) != 0) __nanosleep(1000);
    note_progress();
  });
  for_each_rank(op.group, [&](u32 rank) {
    op.kind == Kind::copy ? Copy{lanes, op, rank}.run() : Mma(lanes, op, rank).run();
    lanes.meet();
  });
  lanes.once([] { atomicExch(&cta().tensor_core_is_busy, 0); });
}

}  // namespace emulator
