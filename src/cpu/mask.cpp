#include "cpu/mask.hpp"

#include <cstdlib>

namespace truetile::cpu {
namespace {

using kernels::Band;
using kernels::Range;

void add_alibi(Panel<kBlockRows>& scores, const Band& band, Range lanes, Range block, float slope) {
  for (int key = 0; key < block.size(); ++key) {
    const int distance = band.position(lanes.begin) - (block.begin + key);
    for (int lane = 0; lane < lanes.size(); ++lane) {
      scores[key * kPanelWidth + lane] -= slope * static_cast<float>(std::abs(distance + lane));
    }
  }
}

void mask(Panel<kBlockRows>& scores, const Band& band, Range lanes, Range block) {
  const Range clear = band.keys_seen_by_all(lanes);
  if (clear.begin <= block.begin && block.end <= clear.end) return;
  for (int lane = 0; lane < lanes.size(); ++lane) {
    const Range visible = band.keys_of(lanes.begin + lane);
    for (int key = block.begin; key < block.end; ++key) {
      if (key < visible.begin || key >= visible.end) {
        scores[(key - block.begin) * kPanelWidth + lane] = -kInfinity;
      }
    }
  }
}

}  // namespace

bool any_visible(const Sequence& sequence, Range lanes, Range block) {
  const Range seen = sequence.band.keys_seen_by_any(lanes);
  return block.begin < seen.end && seen.begin < block.end;
}

void bias_and_mask(Panel<kBlockRows>& scores, const Sequence& sequence, Range lanes, Range block,
                   const kernels::HeadTable& slopes, std::int64_t head) {
  if (slopes.data != nullptr) {
    add_alibi(scores, sequence.band, lanes, block, lookup(slopes, sequence.index, head));
  }
  mask(scores, sequence.band, lanes, block);
}

}  // namespace truetile::cpu
