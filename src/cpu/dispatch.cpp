#include <vector>

#include "base/text.hpp"
#include "cpu/block_kernels.hpp"

namespace truetile::cpu {

namespace generic {
extern const BlockKernels kKernels;
}
namespace avx2 {
extern const BlockKernels kKernels;
}
namespace avx512 {
extern const BlockKernels kKernels;
}

std::span<const BlockKernels> available_kernels() {
  static const std::vector<BlockKernels> available = [] {
    std::vector<BlockKernels> found;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) found.push_back(avx512::kKernels);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      found.push_back(avx2::kKernels);
    }
#endif
    found.push_back(generic::kKernels);
    return found;
  }();
  return available;
}

std::string kernel_name() { return text("cpu_", available_kernels().front().instruction_set); }

}  // namespace truetile::cpu
