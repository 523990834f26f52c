// Writes the values of a block-scaled tensor.
#pragma once

#include "common/chunk.cuh"
#include "common/minifloats.cuh"
#include "common/team.cuh"
#include "ptx/grid.cuh"

namespace truetile::kernels {

class Dequantize {
 public:
  static TT_DEVICE void run(const DequantizeParams& params) {
    const Team team(params.grid, thread_in_grid());
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
    if (thread_in_grid() >= params.grid.threads) return;

    const i64 column = team.position() * kChunkColumns;
    const int columns = columns_inside(params.columns, column, kChunkColumns);
    const BlockMatrix& source = params.source;
    const float global_scale = params.global_scale != nullptr ? *params.global_scale : 1;
    u8 scales[kTeamRows] = {};
    const i64 block = source.format == Format::nvfp4 ? column / block_size(Format::nvfp4)
                                                     : column / block_size(Format::mxfp8);
    for_each_row(team, [&](int member) {
      scales[member] = source.scales[team.scale_offset(member, block, source.layout)];
    });
    u64 codes[kTeamRows] = {};
    if (is_fp4(source.format)) {
      load<u32>(params, team, columns / 2, codes);
    } else {
      load<u64>(params, team, columns, codes);
    }

    with_access(params.out_format, [&](auto access) {
      constexpr int kBytes = decltype(access)::kWide ? 4 : 2;
      for_each_row(team, [&](int member) {
        const float scale = decode_scale(source.format, scales[member]) * global_scale;
        Chunk chunk = decode(source.format, codes[member]);
#pragma unroll
        for (float& value : chunk.values) value *= scale;
        char* const row = params.out + team.row_offset(member, params.columns * kBytes);
        access.store(row + column * kBytes, kBytes, columns, chunk);
      });
    });
  }

 private:
  template <class Step>
  static TT_DEVICE void for_each_row(const Team& team, Step step) {
#pragma unroll
    for (int member = 0; member < kTeamRows; ++member) {
      if (team.has_values(member)) step(member);
    }
  }

  // A Word holds the codes of a whole chunk.
  template <class Word>
  static TT_DEVICE void load(const DequantizeParams& params, const Team& team, int bytes,
                             u64 (&codes)[kTeamRows]) {
    const auto address = [&](int member) {
      return params.source.data + team.position() * sizeof(Word) +
             team.row_offset(member, params.source.row_bytes);
    };
    if (params.source_aligned) {
      for_each_row(team, [&](int member) {
        codes[member] = *reinterpret_cast<const Word*>(address(member));
      });
      return;
    }
#pragma unroll 1
    for (int byte = bytes - 1; byte >= 0; --byte) {
      for_each_row(team,
                   [&](int member) { codes[member] = codes[member] << 8 | address(member)[byte]; });
    }
  }

  static TT_DEVICE Chunk decode(Format format, u64 codes) {
    if (is_fp4(format)) {
      codes = e2m1x4_to_e5m2x4(codes) | static_cast<u64>(e2m1x4_to_e5m2x4(codes >> 16)) << 32;
    }
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kChunkColumns; i += 2) {
      const u16 two = codes >> (i * 8);
      const u32 pair = format == Format::mxfp8 ? ptx::e4m3x2_to_f16x2(two) : e5m2x2_to_f16x2(two);
      chunk.values[i] = ptx::widen(pair, Element::float16);
      chunk.values[i + 1] = ptx::widen(pair >> 16, Element::float16);
    }
    return chunk;
  }
};

}  // namespace truetile::kernels
