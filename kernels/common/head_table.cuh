#pragma once

#include "ptx/math.cuh"

namespace truetile::kernels {

TT_DEVICE float lookup(const HeadTable& table, int batch, int head) {
  const i64 index = batch * table.batch_stride + head * table.head_stride;
  if (table.element == Element::float32) return static_cast<const float*>(table.data)[index];
  return ptx::widen(static_cast<const u16*>(table.data)[index], table.element);
}

}  // namespace truetile::kernels
