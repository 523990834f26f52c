// The first pass of the exact route. It writes the activations as bfloat16, and float16 ones as two
// terms, one after the other. The rest() of a float32 scale is left to the GEMM. Memory bounds it.
//
// For the portable kernel it also reorders K, which does not change a GEMM. There, lane t of a quad
// then decodes 32 consecutive weights, run t of each 128, with one 16- or 32-byte load and one MX
// scale. The tensor cores take one pair from each lane in turn, so pair i of run t goes to place
// 4 i + t.
#pragma once

#include "core/decode.cuh"
#include "core/fragment.cuh"
#include "gemm/fold.cuh"
#include "gemm/params.hpp"
#include "ptx/grid.cuh"

namespace truetile::kernels {

class Widen {
 public:
  static TT_DEVICE void run(const WidenParams& params) {
    if (leaves_to_fast_route(params.folding)) return;
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
    if (has_float_scales(params.source.format)) {
      widen_codes<Format::fp8_1x128>(params);
    } else if (params.source.scales != nullptr) {
      with_format(params.source.format, [&]<Format kFormat>() { widen_codes<kFormat>(params); });
    } else {
      widen_plain(params);
    }
  }

 private:
  static constexpr int kWarpColumns = kWarpThreads * 8;
  static constexpr int kLoads = kWidenSpan / kWarpColumns;

  // `load(row, column)` fetches an octet, and `emit(loaded, store)` calls `store(term, octet)`.
  static TT_DEVICE void for_each_octet(const WidenParams& params, auto load, auto emit) {
    constexpr int kWarps = kWidenThreads / kWarpThreads;
    const int lane = ptx::lane();
    const int padded = round_up(params.columns, kStepDepth);
    const u32 spans = ceil_div(params.columns, kWidenSpan);
    const bool by_runs = params.order != Order::natural;
    const int lane_column =
        by_runs ? lane / 16 * kStepDepth + lane % 4 * 32 + lane / 4 % 4 * 8 : lane * 8;
    for (u32 item = blockIdx.x * kWarps + ptx::uniform(threadIdx.x / kWarpThreads);
         item < params.rows * spans; item += gridDim.x * kWarps) {
      const i64 row = item / spans;
      const int start = item % spans * kWidenSpan;
      const i64 source = params.sources != nullptr ? params.sources[row] : row;
      decltype(load(0, 0)) loaded[kLoads] = {};
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int column = start + i * kWarpColumns + lane_column;
        if (column < params.columns) loaded[i] = load(source, column);
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        emit(loaded[i], [&](int term, Octet octet) {
          auto& pairs = octet.pairs;
          if (by_runs) transpose_quad(pairs);
          const int column = start + i * kWarpColumns + lane * 8;
          u16* const destination = params.widened + (term * params.rows + row) * padded + column;
          if (column < padded) {
            *reinterpret_cast<uint4*>(destination) = {pairs[0], pairs[1], pairs[2], pairs[3]};
          }
        });
      }
    }
  }

  template <Format kFormat>
  static TT_DEVICE void widen_codes(const WidenParams& params) {
    struct Loaded {
      Codes<kFormat, 1> codes;
      u32 scale;
    };
    const BlockMatrix& source = params.source;
    const auto load = [&](i64 row, u32 column) {
      const u32 block = column / block_size(kFormat);
      return Loaded{Codes<kFormat, 1>::streamed(source.data + row * source.row_bytes, column),
                    has_float_scales(kFormat) ? __float_as_uint(*source.float_scale(row, block))
                                              : source.scale(row, block)};
    };
    for_each_octet(params, load, [&](const Loaded& loaded, auto store) {
      store(0, loaded.codes.decode(0, Decoder<kFormat>::scale(loaded.scale),
                                   params.order == Order::by_interleaved_runs));
    });
  }

  static TT_DEVICE void widen_plain(const WidenParams& params) {
    const auto load = [&](i64 row, int column) {
      return Octet::at(params.source.data + row * params.source.row_bytes, column);
    };
    for_each_octet(params, load, [&](Octet high, auto store) {
      if (params.order == Order::by_interleaved_runs) high = high.interleaved();
      if (params.element == Element::float16) store(1, high.split_float16());
      store(0, high);
    });
  }
};

}  // namespace truetile::kernels
