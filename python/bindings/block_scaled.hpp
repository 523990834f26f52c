#pragma once

#include "arrays.hpp"
#include "truetile/block_scaled.hpp"

namespace truetile::python {

// What errors call the arrays of a tensor.
struct PartNames {
  const char* data = "data";
  const char* scales = "scales";
  const char* global_scale = "global_scale";
};

// `parts` is a truetile._block_scaled.Parts.
BlockScaled view_block_scaled(Arrays& arrays, const nb::tuple& parts, PartNames names = {});

}  // namespace truetile::python
