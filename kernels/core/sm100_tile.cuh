// Tiles on Blackwell: MMAs on operands in shared memory, and rows of their sums in tensor memory.
#pragma once

#include "core/element.cuh"
#include "core/long_sum.cuh"
#include "core/params.hpp"
#include "core/sm100_descriptors.hpp"
#include "core/smem_tile.cuh"
#include "ptx/tcgen05.cuh"
#include "ptx/wide.cuh"

namespace truetile::kernels::sm100 {

// A CTA's part of an operand: `kExtent` rows along M or N, by `kDepth` along K.
template <Element kType, Major kMajor, int kExtent, int kDepth>
struct SharedOperand {
  static constexpr OperandFormat kFormat = {kType, kMajor};
  static constexpr int extent = kExtent;
  static constexpr int depth = kDepth;
  using Tile = conditional_t<kMajor == Major::k, SmemTile<kType, kExtent, kDepth>,
                             SmemTile<kType, kDepth, kExtent>>;

  u32 address;

  // The descriptor of the slice that starts `k` deep.
  TT_DEVICE u64 operator()(int k) const {
    constexpr SharedTile kLayout = {kMajor, Tile::kRowBytes, Tile::kAtomBytes, Tile::kPanelBytes};
    return kLayout.descriptor(address,
                              kMajor == Major::k ? Tile::offset(0, k) : Tile::offset(k, 0));
  }

  // Starts to load the map's box into each panel, from `row` of the tile on. The barrier is that of
  // the cluster's first CTA, which must expect the bytes.
  template <int kClusterSize>
  TT_DEVICE void load(const TensorMap& map, ptx::BoxCorner corner, ptx::Mbarrier& loaded,
                      int row = 0) const {
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel, corner.column += Tile::kPanelColumns) {
      const u32 destination = address + panel * Tile::kPanelBytes + Tile::row_offset(row);
      if constexpr (kClusterSize == 1) {
        ptx::tma_load(destination, map, corner, loaded);
      } else {
        ptx::tma_load_for_pair(destination, map, corner, loaded);
      }
    }
  }
};

// Starts d = a b^T, or d += a b^T, for `kRows` rows in each CTA. A pair's CTAs each supply half of
// b. `a(k)` is the descriptor of a slice, or its address in tensor memory; b meets it `first` deep.
template <int kClusterSize, int kRows, Major kMajorOfA = Major::k, class Operand>
TT_DEVICE void start_mma(u32 d, auto a, int first, Operand b, bool adds) {
  constexpr Instruction kInstruction = {kClusterSize * kRows,
                                        kClusterSize * Operand::extent,
                                        {Operand::kFormat.element, kMajorOfA},
                                        Operand::kFormat};
#pragma unroll
  for (int k = 0; k < Operand::depth; k += kMmaDepth)
    ptx::tmem_mma<kClusterSize>(d, a(first + k), b(k), kInstruction.descriptor(),
                                adds || first + k > 0);
}

// The address of a column in the lanes of this warp.
TT_DEVICE u32 own_lanes(u32 column) {
  return (ptx::uniform(threadIdx.x % kLanes - ptx::lane()) << 16) + column;
}

// Adjacent columns of one row, in the thread that has its lane of tensor memory.
struct Span {
  static constexpr int kColumns = 32;

  struct Packed {
    u32 pairs[kColumns / 2];
  };

  float values[kColumns];

  TT_DEVICE ptx::Pair pair(int index) const { return {values[2 * index], values[2 * index + 1]}; }
  TT_DEVICE void set(int index, ptx::Pair both) {
    values[2 * index] = both.halves().x;
    values[2 * index + 1] = both.halves().y;
  }

  TT_DEVICE void scale(float factor) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) set(i, pair(i) * factor);
  }

  // Overwrites the columns outside a range, which counts from the span's first.
  TT_DEVICE void keep(Range kept, float hidden) {
    const u32 bits = ptx::low_bits(max(kept.end, 0)) & ~ptx::low_bits(max(kept.begin, 0));
#pragma unroll
    for (int i = 0; i < kColumns; ++i) values[i] = bits & 1U << i ? values[i] : hidden;
  }

  template <Element kElement>
  TT_DEVICE Packed rounded() const {
    Packed packed;
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) packed.pairs[i] = ptx::pack<kElement>(pair(i));
    return packed;
  }

  // To global memory, where the row has so many `columns` left. Unless it has `kAnyLayout`, it
  // starts and ends on 16-byte boundaries.
  template <Element kElement, bool kAnyLayout = false>
  TT_DEVICE void write(Stored<kElement>* destination, int columns) const {
    constexpr int kPerWord = 4 / bytes_of(kElement);
    u32 words[kColumns / kPerWord];
#pragma unroll
    for (int i = 0; i < kColumns / kPerWord; ++i)
      words[i] = kPerWord == 1 ? __float_as_uint(values[i])
                               : ptx::pack<kElement>(pair(i % (kColumns / 2)));
    __builtin_assume(__isGlobal(destination));
    const u64 address = reinterpret_cast<u64>(destination);
    if (columns >= kColumns && address % 32 == 0) {
#pragma unroll
      for (int i = 0; i < kColumns / kPerWord; i += 8)
        ptx::store_eight_words(destination + i * kPerWord, words + i);
    } else if (!kAnyLayout || (columns >= kColumns && address % 16 == 0)) {
#pragma unroll
      for (int i = 0; i < kColumns / kPerWord; i += 4) {
        if (i * kPerWord < columns)
          *reinterpret_cast<uint4*>(destination + i * kPerWord) = {words[i], words[i + 1],
                                                                   words[i + 2], words[i + 3]};
      }
    } else {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        if (i < columns) destination[i] = narrowed<kElement>(values[i]);
      }
    }
  }
};

// Reads spans that start `stride` columns apart.
template <int kSpans>
TT_DEVICE void read_tmem(Span (&spans)[kSpans], u32 address, int stride = Span::kColumns) {
#pragma unroll
  for (int i = 0; i < kSpans; ++i) ptx::load_tmem(spans[i].values, address + i * stride);
  ptx::wait_for_tmem_loads();
#pragma unroll
  for (int i = 0; i < kSpans * Span::kColumns; ++i)
    ptx::pin(spans[i / Span::kColumns].values[i % Span::kColumns]);
}

TT_DEVICE Span read_tmem(u32 address) {
  Span span[1];
  read_tmem(span, address);
  return span[0];
}

// The finished parts of a RowSums. It lives in local memory: see Carry.
template <int kColumns>
using RowCarry = Carry<Span::kColumns>[kColumns / Span::kColumns];

// The sums in the thread's lane. No MMA may be adding to them while it changes them.
template <int kColumns>
struct RowSums {
  u32 address;

  // Calls `visit(span, column)` for each span. If they do not `exist`, they are zero.
  TT_DEVICE void for_each(bool exist, auto visit) const {
#pragma unroll 1
    for (int column = 0; column < kColumns; column += Span::kColumns) {
      Span span = {};
      if (exist) span = read_tmem(address + column);
      visit(span, column);
      __syncwarp();
    }
  }

  TT_DEVICE void scale(float factor) const {
    change([&](Span& span, int) { span.scale(factor); });
  }

  // See Carry::take().
  TT_DEVICE void end_part(RowCarry<kColumns>& carry, bool first, bool last = false,
                          float factor = 1) const {
    change([&](Span& span, int column) {
      carry[column / Span::kColumns].take(span.values, first, last, {factor, factor});
    });
  }

 private:
  TT_DEVICE void change(auto visit) const {
    for_each(true, [&](Span& span, int column) {
      visit(span, column);
      __syncwarp();
#pragma unroll
      for (int first = 0; first < Span::kColumns; first += 16) {
        u32 words[16];
#pragma unroll
        for (int i = 0; i < 16; ++i) words[i] = __float_as_uint(span.values[first + i]);
        ptx::store_tmem(address + column + first, words);
      }
    });
    ptx::wait_for_tmem_stores();
  }
};

}  // namespace truetile::kernels::sm100
