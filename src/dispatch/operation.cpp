#include "dispatch/operation.hpp"

#include <algorithm>

#include "base/checked.hpp"
#include "base/text.hpp"

namespace truetile::ops {

void Result::expect(Layout layout, Argument like) {
  if (!view) {
    if (wanted) to_make = Blank{layout.shape, layout.dtype.value_or(like.view.dtype)};
    return;
  }
  const Argument given = argument();
  require_shape(given, layout.shape, layout.axes);
  layout.dtype ? require_dtype(given, *layout.dtype) : require_same_dtype(given, like);
  require_same_device(given, like);
  if (layout.contiguous) require_contiguous(given);
}

std::array<Argument, 3> parts_of(const BlockScaled& tensor, PartNames names) {
  return {{{names.data, tensor.data},
           {names.scales, tensor.scales},
           optional_argument(names.global_scale, tensor.global_scale)}};
}

}  // namespace truetile::ops

namespace truetile::dispatch {

void Tensors::require_no_aliasing() const {
  for (std::size_t index = 0; index < updated_.size(); ++index) {
    ops::require_own_memory({&updated_[index], 1}, read_);
    for (std::size_t other = 0; other < index; ++other) {
      ops::require_no_common_element(updated_[index], updated_[other]);
    }
  }
  ops::require_own_memory(results_, read_);
  if (!updated_.empty()) ops::require_own_memory(results_, updated_);
}

void give_placeholder(ops::Result& result, Device device) {
  alignas(256) static char nowhere;
  if (!result.to_make) return;
  const ops::Shape& shape = result.to_make->shape;
  TensorView view = {&nowhere, result.to_make->dtype, device, shape.rank, shape.sizes};
  std::int64_t stride = 1;
  for (int axis = shape.rank - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    stride = checked_product("the size of a result", {stride, shape.sizes[axis]});
  }
  result.view = view;
}

}  // namespace truetile::dispatch
