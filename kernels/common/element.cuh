// Values whose element type is known only at run time.
#pragma once

#include "common/page_table.hpp"
#include "ptx/math.cuh"

namespace truetile::kernels {

// Calls body<element>().
template <class Body>
TT_DEVICE void with_element(Element element, Body body) {
  if (element == Element::bfloat16) return body.template operator()<Element::bfloat16>();
  if (element == Element::float16) return body.template operator()<Element::float16>();
  body.template operator()<Element::float32>();
}

template <Element kElement>
TT_DEVICE auto narrowed(float value) {
  if constexpr (kElement == Element::float32) {
    return value;
  } else {
    return static_cast<u16>(ptx::pack<kElement>(value, 0));
  }
}

template <Element kElement>
using Stored = decltype(narrowed<kElement>(0));

TT_DEVICE float lookup(const HeadTable& table, int batch, int head) {
  const i64 index = batch * table.batch_stride + head * table.head_stride;
  if (table.element == Element::float32) return static_cast<const float*>(table.data)[index];
  return ptx::widen(static_cast<const u16*>(table.data)[index], table.element);
}

// NaN for a scale that is not positive and finite.
TT_DEVICE float value_of(const CacheFactor& factor, int request, int kv_head) {
  if (factor.table.data == nullptr) return factor.constant;
  const float scale = factor.constant * lookup(factor.table, request, kv_head);
  return scale > 0 && scale < ptx::infinity() ? scale : ptx::nan();
}

}  // namespace truetile::kernels
