#include "truetile/tensor.hpp"

#include <algorithm>

#include "base/integers.hpp"

namespace truetile {

TensorView TensorView::contiguous(void* data, DType dtype, std::initializer_list<int64_t> shape,
                                  Device device) {
  if (shape.size() > kMaxRank) fail("shape has ", shape.size(), " axes; at most 8 are accepted");
  TensorView view{data, dtype, device, static_cast<int>(shape.size())};
  std::ranges::copy(shape, view.shape.begin());
  int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    stride = checked_product("the size of shape", {stride, view.shape[axis]});
  }
  return view;
}

int64_t TensorView::size() const {
  int64_t count = 1;
  for (const int64_t extent : shape_of(*this)) {
    if (__builtin_mul_overflow(count, extent, &count))
      fail("the size of a tensor does not fit 64 bits");
  }
  return count;
}

}  // namespace truetile
