// Building a mask: one of two operations packs its elements, and a third makes its indices.
#pragma once

#include "attention/params.hpp"
#include "dispatch/operation.hpp"
#include "ops/mask/problem.hpp"
#include "truetile/mask.hpp"

namespace truetile::ops {

inline constexpr std::array kBoolean = {DType::boolean};
inline constexpr std::array kInt32 = {DType::int32};

// The back ends take the results' addresses from `params()`, since validate() comes before those.
template <class Op>
struct MaskStep {  // NOLINT(bugprone-crtp-constructor-accessibility): operations are aggregates
  void cpu(const kernels::MaskSizes& sizes) const { cpu::build_mask(self().params(sizes)); }
  void gpu(const kernels::MaskSizes& sizes, gpu::Launches& launches) const {
    gpu::build_mask(self().params(sizes), launches);
  }

  const Op& self() const { return static_cast<const Op&>(*this); }
};

struct PackMask : MaskStep<PackMask> {
  static constexpr const char* kName = "pack_mask";

  TensorView visible;
  Result elements = {{.name = "elements", .role = Role::result}};

  void fields(auto&& visit) {
    visit(visible, {"visible", kBoolean});
    visit(elements);
  }

  kernels::MaskSizes validate();
  kernels::PackBitsParams params(const kernels::MaskSizes& sizes) const;
};

struct PackIntervals : MaskStep<PackIntervals> {
  static constexpr const char* kName = "pack_intervals";

  TensorView starts;
  TensorView ends;
  std::optional<int64_t> keys;
  Result elements = {{.name = "elements", .role = Role::result}};

  void fields(auto&& visit) {
    visit(starts, {"starts", kIndices});
    visit(ends, {"ends", kIndices});
    visit(keys, {"keys"});
    visit(elements);
  }

  kernels::MaskSizes validate();
  kernels::PackIntervalsParams params(const kernels::MaskSizes& sizes) const;
};

struct IndexMask : MaskStep<IndexMask> {
  static constexpr const char* kName = "index_mask";

  TensorView elements;
  std::optional<int64_t> keys;
  Result key_blocks = {{.name = "key_blocks", .role = Role::result}};
  Result query_blocks = {{.name = "query_blocks", .role = Role::result}};

  void fields(auto&& visit) {
    visit(elements, {"elements", kInt32});
    visit(keys, {"keys"});
    visit(key_blocks);
    visit(query_blocks);
  }

  kernels::MaskSizes validate();
  kernels::MaskIndexing params(const kernels::MaskSizes& sizes) const;
};

// Checks that the parts of a mask belong together, and lie on the device of `other`.
kernels::MaskSizes validate(const Mask& mask, Argument other);

void describe_mask(const Mask& mask, const kernels::MaskSizes& sizes, kernels::Masking& masking);

}  // namespace truetile::ops
