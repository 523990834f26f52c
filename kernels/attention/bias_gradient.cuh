// What the kernels for the gradient of a bias share. It is dS, summed over all that read the same
// element of the bias.
//
// A CTA recomputes dS for the squares of one piece (see BiasLines). Those read the same elements at
// the same places, so their sum stays in registers and has a fixed order. Where places or pieces
// share an element too, AddBiasSquares adds them up.
#pragma once

#include "attention/general_mask.cuh"

namespace truetile::kernels {

TT_DEVICE void store_gradient(const BiasGradientOutput& output, i64 index, float value) {
  with_element(output.element, [&]<Element kElement>() {
    static_cast<Stored<kElement>*>(output.result)[index] = narrowed<kElement>(value);
  });
}

// Of a warp, whose rows begin at `row` within the square.
template <int kSide>
TT_DEVICE void store_piece(const BiasGradientOutput& output, u32 index, Accumulator<kSide>& sums,
                           int row) {
  const u32 lane = ptx::fresh_lane();
  if (output.squares != nullptr) {
    float* const first = output.squares +
                         (i64{index} * kSide + row + fragment_row(0, lane)) * kSide +
                         fragment_column(lane);
#pragma unroll
    for (int i = 0; i < kSide / 2; i += 2)
      *reinterpret_cast<float2*>(first + i / 2 % 2 * 8 * kSide + i / 4 * 8) = {sums.values[i],
                                                                               sums.values[i + 1]};
    return;
  }
  const BiasLines& lines = output.lines;
  const BiasLines::Piece piece = lines.piece(index);
  const int rows = lines.queries - piece.query - row;
  const int columns = lines.keys - piece.key;
  with_element(output.element, [&]<Element kElement>() {
    auto* const first = static_cast<Stored<kElement>*>(output.result) +
                        (i64{piece.matrix} * lines.queries + piece.query + row) * lines.keys +
                        piece.key;
    if constexpr (kElement != Element::float32) {
      if ((reinterpret_cast<u64>(output.result) | 2 * lines.keys) % sizeof(uint4) == 0) {
        Operand<kSide> rounded;
        sums.template round_into<kElement>(rounded);
        return store_rows(rounded, first, {.row_stride = lines.keys, .columns = columns}, rows);
      }
    }
    sums.for_each([&](float sum, int own_row, int place) {
      const int query = fragment_row(own_row, lane);
      if (query < rows && sums.column_offset(place) < columns - fragment_column(lane))
        (first + i64{query} * lines.keys + fragment_column(lane))[sums.column_offset(place)] =
            narrowed<kElement>(sum);
    });
  });
}

struct AddBiasSquares {
  static TT_DEVICE void run(const BiasGradientOutput& output) {
    const BiasLines& lines = output.lines;
    const i64 index = (i64{blockIdx.x} * kAddBiasThreads + threadIdx.x) / lines.adders();
    const bool exists = index < lines.matrices() * lines.elements();
    const int adder = threadIdx.x % lines.adders();
    const float share = exists ? share_of(output, index, adder) : 0;
    const float total = lines.adders() == kWarpThreads
                            ? ptx::sum_lanes<kWarpThreads>(share)
                            : ptx::sum_lanes<BiasLines::kFewAdders>(share);
    if (exists && adder == 0) store_gradient(output, index, total);
  }

 private:
  static TT_DEVICE float share_of(const BiasGradientOutput& output, i64 index, int adder) {
    using Sharing = BiasLines::Sharing;
    const BiasLines& lines = output.lines;
    const int side = lines.side;
    const int element = static_cast<int>(index % lines.elements());
    const i64 count = lines.count();
    const float* const squares =
        output.squares + index / lines.elements() * count * lines.parts * side * side;
    const auto at = [&](i64 line, int part, int row, int column) {
      return squares[((line * lines.parts + part) * side + row) * side + column];
    };
    double sum = 0;
    if (lines.sharing == Sharing::none) {
      const int query = element / lines.keys;
      const int key = element % lines.keys;
      for (int part = adder; part < lines.parts; part += lines.adders())
        sum += at(query / side * lines.key_squares() + key / side, part, query % side, key % side);
      return static_cast<float>(sum);
    }
    // `place` counts through the columns of all the lines.
    const auto in_column = [&](int place, int part, int row) {
      return place >= 0 && place < count * side
                 ? at(place >> __ffs(side) - 1, part, row, place & side - 1)
                 : 0;
    };
    const bool slants = lines.sharing == Sharing::diagonals;
    const int first =
        slants ? element + 1 - lines.queries + (lines.query_squares() - 1) * side : element;
    for (int part = 0; part < lines.parts; ++part) {
      if (lines.sharing == Sharing::keys) {
        for (int column = adder; column < side; column += kWarpThreads)
          sum += at(element / side, part, element % side, column);
      } else if (lines.sharing == Sharing::all) {
        for (int place = adder; place < lines.keys; place += kWarpThreads) {
          for (int row = 0; row < side; ++row) sum += in_column(place, part, row);
        }
      } else {
#pragma unroll 8
        for (int row = adder; row < side; row += lines.kFewAdders)
          sum += in_column(first + (slants ? row : 0), part, row);
      }
    }
    return static_cast<float>(sum);
  }
};

}  // namespace truetile::kernels
