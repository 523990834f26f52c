#pragma once

#include <cstring>
#include <random>
#include <vector>

#include "cpu/elements.hpp"

namespace truetile::cuda {

// One buffer that starts as NaN, in which tensors are known by their offsets.
class Arena {
 public:
  struct Tensor {
    std::size_t offset = 0;
    TensorView view;

    TensorView at(char* base) const {
      TensorView placed = view;
      placed.data = base + offset;
      return placed;
    }
  };

  Tensor add(DType dtype, std::initializer_list<std::int64_t> shape) {
    const Tensor tensor = {memory.size(), TensorView::contiguous(nullptr, dtype, shape)};
    memory.resize(
        memory.size() + kernels::round_up<std::int64_t>(tensor.view.size() * size_of(dtype), 16),
        '\xff');
    return tensor;
  }

  template <class T>
  Tensor add(const std::vector<T>& values) {
    const Tensor tensor =
        add(std::is_same_v<T, float> ? DType::float32 : DType::int32, {std::ssize(values)});
    std::memcpy(memory.data() + tensor.offset, values.data(), values.size() * sizeof(T));
    return tensor;
  }

  // Every head of one row, or of one slot of a page.
  void draw(const Tensor& tensor, std::int64_t batch, std::int64_t row) {
    std::vector<float> values(tensor.view.shape[3]);
    for (std::int64_t head = 0; head < tensor.view.shape[2]; ++head) {
      for (float& value : values) value = static_cast<float>(random_() % 1024) / 256 - 2;
      cpu::write_row(tensor.at(memory.data()), {batch, row, head}, values.data(), 1);
    }
  }

  Tensor add_random(DType dtype, std::int64_t batch, std::int64_t rows, std::int64_t heads,
                    std::int64_t columns) {
    const Tensor tensor = add(dtype, {batch, rows, heads, columns});
    for (std::int64_t row = 0; row < batch * rows; ++row) draw(tensor, row / rows, row % rows);
    return tensor;
  }

  std::vector<char> memory;

 private:
  std::minstd_rand random_;
};

}  // namespace truetile::cuda
