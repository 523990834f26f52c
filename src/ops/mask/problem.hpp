// The steps of building a mask, on each back end. None has work if its result is empty.
#pragma once

#include "dispatch/self_check.hpp"
#include "mask/build.hpp"
#include "truetile/mask.hpp"

namespace truetile::cpu {

void build_mask(const kernels::PackBitsParams& params);
void build_mask(const kernels::PackIntervalsParams& params);
void build_mask(const kernels::MaskIndexing& params);

}  // namespace truetile::cpu

namespace truetile::gpu {

void build_mask(const kernels::PackBitsParams& params, Launches& launches);
void build_mask(const kernels::PackIntervalsParams& params, Launches& launches);
void build_mask(const kernels::MaskIndexing& params, Launches& launches);

void list_masks(KernelList& list);

// A mask for self-checks, whose blocks have every cover and whose rows include some that see
// nothing. It is built by the CPU.
class CheckMask {
 public:
  CheckMask(CheckCase& check, kernels::MaskSizes sizes, bool intervals);

  // Builds it again, on a GPU if there are `launches`.
  void build(char* base, Launches* launches = nullptr) const;

  Mask at(char* base) const;

  // So that a check sees what build() leaves unwritten.
  void erase(char* base) const;

 private:
  kernels::MaskSizes sizes_;
  bool intervals_;
  CheckCase::Tensor starts_, ends_, visible_, elements_, key_blocks_, query_blocks_;
};

// Says how the masks that a GPU builds differ from those of the CPU; empty if they do not.
std::string check_masks(Launches& launches);

}  // namespace truetile::gpu
