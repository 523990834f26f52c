#include "cpu/dropout.hpp"

#include <algorithm>
#include <utility>

namespace truetile::cpu {

using kernels::Range;

void DropoutFactors::draw(const kernels::DropoutParams& params, std::int64_t sequence,
                          std::int64_t head, Range lanes, Range block, bool lanes_are_keys) {
  constexpr int kSpan = kernels::DropoutParams::kSpan;
  const auto [queries, keys] = lanes_are_keys ? std::pair(block, lanes) : std::pair(lanes, block);
  const int query_step = lanes_are_keys ? kPanelWidth : 1;
  const int key_step = lanes_are_keys ? 1 : kPanelWidth;
  const auto spread = [&](int query, int span, kernels::u32 bits) {
    if (query < queries.begin || query >= queries.end) return;
    const int end = std::min((span + 1) * kSpan, keys.end);
    for (int key = std::max(span * kSpan, keys.begin); key < end; ++key) {
      factors_[(query - queries.begin) * query_step + (key - keys.begin) * key_step] =
          static_cast<float>(bits >> key % kSpan & 1) * params.gain;
    }
  };
  rows_ = block.size();
  for (int query = queries.begin / kSpan * kSpan; query < queries.end; ++query) {
    for (int span = keys.begin / kSpan; (query & 8) == 0 && span * kSpan < keys.end; ++span) {
      const kernels::u32 bits = params.kept(*params.seed, sequence, head, query, span);
      spread(query, span, bits);
      spread(query + 8, span, bits >> kSpan);
    }
  }
}

void DropoutFactors::apply(Panel<kBlockRows>& values) const {
  for (int index = 0; index < rows_ * kPanelWidth; ++index) values[index] *= factors_[index];
}

}  // namespace truetile::cpu
