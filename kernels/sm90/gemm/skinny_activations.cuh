// A lane's activations in one round of the skinny product, fetched from global memory and widened
// in the order of the weights' Decoder.
#pragma once

#include "common/decode.cuh"
#include "common/fragment.cuh"
#include "sm90/gemm/config.hpp"

namespace truetile::kernels::sm90 {

template <Format kWeights, int kOctets>
class SkinnyActivations {
 public:
  using Octets = Octet[kThreadRows][kOctets];

  // Tokens past the last repeat it.
  explicit TT_DEVICE SkinnyActivations(const SkinnyParams& params)
      : params_(params), source_(params.activations) {
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const int token = smaller(fragment_row(row), params.result.tokens - 1);
      rows_[row] = source_.data + token * source_.row_bytes;
      scales_[row] = source_.scales + source_.layout.row_offset(token);
      ptx::pin(rows_[row]);
      ptx::pin(scales_[row]);
    }
  }

  // So do columns past the last, whose weights are zero.
  TT_DEVICE void fetch(int column, Octets& octets) const {
    column = smaller(column, params_.columns - 8 * kOctets);
    if (params_.result.tokens > 8) {
      fetch_rows<2>(column, octets);
    } else {
      for (Octet& octet : octets[1]) octet = {};
      fetch_rows<1>(column, octets);
    }
  }

 private:
  static constexpr bool kInterleaved = Decoder<kWeights>::kInterleaves;

  template <int kRows>
  TT_DEVICE void fetch_rows(u32 column, Octets& octets) const {
    if (source_.scales == nullptr) {
      fetch_plain<kRows>(column, octets);
    } else if constexpr (kWeights == Format::nvfp4) {
      fetch_codes<kWeights, kRows>(column, octets);
    } else {
      with_mx_format(source_.format,
                     [&]<Format kFormat>() { fetch_codes<kFormat, kRows>(column, octets); });
    }
  }

  // float16 comes as two terms, of which the second takes the place of tokens 8 to 15.
  template <int kRows>
  TT_DEVICE void fetch_plain(u32 column, Octets& octets) const {
#pragma unroll
    for (int i = 0; i < kRows * kOctets; ++i) {
      const Octet octet = Octet::at(rows_[i / kOctets] + column * kElementBytes, i % kOctets * 8);
      octets[i / kOctets][i % kOctets] = kInterleaved ? octet.interleaved() : octet;
    }
    if (kRows == 1 && params_.element == Element::float16) {
#pragma unroll
      for (int i = 0; i < kOctets; ++i) octets[1][i] = octets[0][i].split_float16();
    }
  }

  template <Format kFormat, int kRows>
  TT_DEVICE void fetch_codes(u32 column, Octets& octets) const {
    constexpr int kLoads = kOctets / 2;
    const i64 first_scale = source_.layout.offset(0, column / block_size(kFormat));
    Codes<kFormat, 2> codes[kRows][kLoads];
    u32 scales[kRows][kLoads];
#pragma unroll
    for (int i = 0; i < kRows * kLoads; ++i) {
      const int row = i / kLoads;
      const int load = i % kLoads;
      codes[row][load] = Codes<kFormat, 2>::at(rows_[row] + column / elements_per_byte(kFormat), 16 * load);
      scales[row][load] = scales_[row][first_scale + 16 * load / block_size(kFormat)];
    }
#pragma unroll
    for (int i = 0; i < kRows * kOctets; ++i) {
      const int row = i / kOctets;
      const int load = i % kOctets / 2;
      octets[row][i % kOctets] =
          codes[row][load].decode(i % 2, Decoder<kFormat>::scale(scales[row][load]), kInterleaved);
    }
  }

  const SkinnyParams& params_;
  const BlockMatrix& source_;
  const u8* rows_[kThreadRows];
  const u8* scales_[kThreadRows];
};

}  // namespace truetile::kernels::sm90
