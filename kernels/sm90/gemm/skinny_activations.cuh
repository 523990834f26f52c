// One warp's activations in the skinny product: loaded a round ahead as they are, and widened in
// the order of the weights' Decoder.
#pragma once

#include "sm90/gemm/packed.cuh"

namespace truetile::kernels::sm90 {

template <Format kWeights>
class SkinnyActivations {
 public:
  static constexpr int kOctets = PackedBlock<kWeights>::kOctets;

  // The lane's 32 columns of its two tokens. Tokens past the last hold anything.
  using Octets = Octet[kThreadRows][kOctets];
  using Buffer = SharedTile<kSkinnyTokens, kStepDepth>;

  struct Control {
    u32 scales[scale_words(kWeights)][kSkinnyTokens];
    ptx::Mbarrier full;
  };

  // The factor by which the octets are too small.
  static TT_DEVICE float shortfall(const SkinnyParams& params) {
    return params.activations.scales == nullptr ? 1 : Decoder<kWeights>::kShortfall;
  }

  TT_DEVICE SkinnyActivations(const SkinnyParams& params, Buffer& buffer, Control& control)
      : params_(params), source_(params.activations), buffer_(buffer), control_(control) {
    const int token = ptx::lane() % kSkinnyTokens;
    scale_row_ = ScaleRow(source_, token, token < params.result.tokens ? params.scale_blocks : 0);
    if (ptx::elect_one()) control.full.init(1 + kWarpThreads);
  }

  TT_DEVICE void start_load(int step) {
    if (step >= params_.steps) return;
    const bool plain = source_.scales == nullptr;
    const int row_bytes = plain ? kStepDepth * kElementBytes : step_bytes(source_.format);
    if (ptx::elect_one()) {
      control_.full.arrive_expecting(params_.result.tokens * row_bytes);
      ptx::tma_load(buffer_.address(), params_.activation_map, {step * row_bytes}, control_.full);
      if (plain) {
        ptx::tma_load(buffer_.address() + Buffer::kPanelBytes, params_.activation_map,
                      {step * row_bytes + static_cast<int>(Buffer::kRowBytes)}, control_.full);
      }
    }
    __syncwarp();
    if (!plain) {
      // Each half of the warp takes one of a row's words.
      constexpr int kWords = scale_words(kWeights);
      const int lane = ptx::fresh_lane();
#pragma unroll
      for (int first = 0; first < kWords; first += 2) {
        const int word = first + lane / kSkinnyTokens;
        if (word >= kWords) break;
        scale_row_.start_copy<false>(control_.scales[word][lane % kSkinnyTokens], source_,
                                     step * (kWords - 1) + word);
      }
    }
    control_.full.arrive_after_copies();
    __syncwarp();
  }

  // After this the buffer is free.
  TT_DEVICE void finish_load(Octets& octets) {
    control_.full.wait(parity_);
    parity_ ^= 1;
    if (params_.result.tokens > 8) {
      widen<2>(octets);
    } else {
      for (Octet& octet : octets[1]) octet = {};
      widen<1>(octets);
    }
    ptx::fence_async_proxy();
    __syncwarp();
  }

 private:
  static constexpr bool kInterleaved = Decoder<kWeights>::kInterleaves;

  template <int kRows>
  TT_DEVICE void widen(Octets& octets) const {
    if (source_.scales == nullptr) {
      widen_plain<kRows>(octets);
    } else if constexpr (kWeights == Format::nvfp4) {
      widen_codes<kWeights, kRows>(octets);
    } else {
      with_mx_format(source_.format,
                     [&]<Format kFormat>() { widen_codes<kFormat, kRows>(octets); });
    }
  }

  // float16 comes as two terms, of which the second takes the place of tokens 8 to 15.
  template <int kRows>
  TT_DEVICE void widen_plain(Octets& octets) const {
    const int lane = ptx::fresh_lane();
    const u32 start =
        Buffer::swizzled(Buffer::offset(fragment_row(0, lane), lane % 4 * 8 * kOctets));
#pragma unroll
    for (int i = 0; i < kRows * kOctets; ++i) {
      Octet& octet = octets[i / kOctets][i % kOctets];
      ptx::load_four_words(octet.pairs, buffer_.address() + (start ^ i % kOctets * 16) +
                                            Buffer::offset(i / kOctets * 8, 0));
      if (kInterleaved) octet = octet.interleaved();
    }
    if (kRows == 1 && params_.element == Element::float16) {
#pragma unroll
      for (int i = 0; i < kOctets; ++i) octets[1][i] = octets[0][i].split_float16();
    }
  }

  template <Format kFormat, int kRows>
  TT_DEVICE void widen_codes(Octets& octets) const {
    using Reader = BlockReader<kFormat, kSkinnyTokens>;
    const Reader reader(source_, fragment_row(0, ptx::fresh_lane()));
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const auto block =
          reader.read(reinterpret_cast<const Reader::Tile&>(buffer_), control_.scales, 8 * row);
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        octets[row][i] =
            kFormat == Format::nvfp4 ? block.quick_octet(i) : block.template octet<kInterleaved>(i);
      }
    }
  }

  const SkinnyParams& params_;
  const BlockMatrix& source_;
  Buffer& buffer_;
  Control& control_;
  ScaleRow scale_row_;
  u32 parity_ = 0;
};

}  // namespace truetile::kernels::sm90
