// What depends on positions. `lanes` are queries of the sequence and `block` keys; a transposed
// sequence swaps them.
#pragma once

#include "cpu/sequences.hpp"

namespace truetile::cpu {

bool any_visible(const Sequence& sequence, kernels::Range lanes, kernels::Range block);

// Adds ALiBi if there are slopes, and sets hidden scores to -inf.
void bias_and_mask(Panel<kBlockRows>& scores, const Sequence& sequence, kernels::Range lanes,
                   kernels::Range block, const kernels::HeadTable& slopes, std::int64_t head);

}  // namespace truetile::cpu
