// Which blocks of columns a warp's rows see. It lives in shared memory, which spares registers.
#pragma once

#include "common/band.hpp"
#include "ptx/warp.cuh"

namespace truetile::kernels::sm80 {

struct alignas(16) Sight {
  Range seen;
  Range plain;  // columns that need neither the mask nor modified scores

  TT_DEVICE void look(const Band& band, Range queries, bool modifies_scores) {
    const Range any = band.keys_seen_by_any(queries);
    *this = {any.empty() ? Range{} : any,
             modifies_scores ? Range{} : band.keys_seen_by_all(queries)};
    __syncwarp();
  }

  TT_DEVICE bool sees(int first, int columns) const {
    return (first < seen.end) & (first + columns > seen.begin);
  }
  TT_DEVICE bool at_edge(int first, int columns) const {
    return (first < plain.begin) | (first + columns > plain.end);
  }
};

}  // namespace truetile::kernels::sm80
