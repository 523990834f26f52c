// Where a trial runs: on a GPU for a self-check, and on the host when the trial itself is tested.
#pragma once

#include <functional>
#include <vector>

#include "runtime/stream.hpp"

namespace truetile::cuda {

// Calls `work` with the address of `memory` as a back end sees it, and brings back what changed.
using Placement =
    std::function<void(std::vector<char>& memory, const std::function<void(char*)>& work)>;

inline Placement on_gpu(runtime::Stream& stream) {
  return [&stream](std::vector<char>& memory, const std::function<void(char*)>& work) {
    char* const copy = stream.upload(memory);
    work(copy);
    stream.download(copy, memory);
  };
}

}  // namespace truetile::cuda
