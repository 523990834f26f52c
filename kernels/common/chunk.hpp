// What the host and chunk.cuh agree on.
#pragma once

#include "common/types.hpp"

namespace truetile::kernels {

inline constexpr int kChunkColumns = 8;  // that a thread handles at once

struct ChunkFormat {
  Element element;
  bool aligned;  // every chunk is whole, contiguous and on a 16-byte boundary
};

}  // namespace truetile::kernels
