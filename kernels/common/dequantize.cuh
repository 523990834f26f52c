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

    Chunk chunks[kTeamRows];
    with_format(params.source.format,
                [&]<Format kFormat>() { read<kFormat>(params, team, chunks); });
    with_access(params.out_format, [&](auto access) {
      constexpr int kBytes = decltype(access)::kWide ? 4 : 2;
      char* const first = params.out + team.position() * kChunkColumns * kBytes;
      for_each_row(team, [&](int member) {
        access.store(first + team.row_offset(member, params.columns * kBytes), kBytes,
                     columns_of(params, team), chunks[member]);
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

  static TT_DEVICE int columns_of(const DequantizeParams& params, const Team& team) {
    return columns_inside(params.columns, team.position() * kChunkColumns, kChunkColumns);
  }

  template <Format kFormat>
  static TT_DEVICE void read(const DequantizeParams& params, const Team& team,
                             Chunk (&chunks)[kTeamRows]) {
    const BlockMatrix& source = params.source;
    const float global_scale = params.global_scale != nullptr ? *params.global_scale : 1;
    const i64 block = team.position() / (block_size(kFormat) / kChunkColumns);
    u8 scales[kTeamRows] = {};
    for_each_row(team, [&](int member) {
      scales[member] = source.scales[team.scale_offset(member, block, source.layout)];
    });
    u64 codes[kTeamRows] = {};
    load_codes<kFormat>(params, team, codes);
#pragma unroll
    for (int member = 0; member < kTeamRows; ++member) {
      chunks[member] =
          decode<kFormat>(codes[member], scale_value(kFormat, scales[member]) * global_scale);
    }
  }

  template <Format kFormat>
  static TT_DEVICE void load_codes(const DequantizeParams& params, const Team& team,
                                   u64 (&codes)[kTeamRows]) {
    constexpr int kBytes = kChunkColumns / elements_per_byte(kFormat);
    const auto address = [&](int member) {
      return params.source.data + team.position() * kBytes +
             team.row_offset(member, params.source.row_bytes);
    };
    if (params.source_aligned) {
      for_each_row(team, [&](int member) {
        codes[member] = kBytes == sizeof(u64) ? *reinterpret_cast<const u64*>(address(member))
                                              : *reinterpret_cast<const u32*>(address(member));
      });
      return;
    }
#pragma unroll 1
    for (int byte = columns_of(params, team) / elements_per_byte(kFormat) - 1; byte >= 0; --byte) {
      for_each_row(team,
                   [&](int member) { codes[member] = codes[member] << 8 | address(member)[byte]; });
    }
  }

  template <Format kFormat>
  static TT_DEVICE Chunk decode(u64 codes, float scale) {
    if constexpr (is_fp4(kFormat)) {
      codes = e2m1x4_to_e5m2x4(codes) | static_cast<u64>(e2m1x4_to_e5m2x4(codes >> 16)) << 32;
    }
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kChunkColumns; i += 2) {
      const u16 two = codes >> (i * 8);
      const u32 pair = kFormat == Format::mxfp8 ? ptx::e4m3x2_to_f16x2(two) : e5m2x2_to_f16x2(two);
      chunk.values[i] = ptx::widen(pair, Element::float16) * scale;
      chunk.values[i + 1] = ptx::widen(pair >> 16, Element::float16) * scale;
    }
    return chunk;
  }
};

}  // namespace truetile::kernels
