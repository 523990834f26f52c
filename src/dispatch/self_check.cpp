#include "dispatch/self_check.hpp"

#include <algorithm>
#include <cmath>

#include "base/text.hpp"
#include "cpu/elements.hpp"

namespace truetile::gpu {
namespace {

TensorView as_one_row(char* data, DType dtype, int64_t size) {
  return TensorView::contiguous(data, dtype, {1, 1, 1, size});
}

}  // namespace

Placement on_gpu(Launches& launches) {
  return [&stream = launches.stream()](std::vector<char>& memory, const CheckWork& work) {
    char* const copy = stream.upload(memory);
    work(copy);
    stream.download(copy, memory);
  };
}

CheckCase::Tensor CheckCase::add(DType dtype, Shape shape) {
  return add_like({0, TensorView::contiguous(nullptr, dtype, shape)});
}

CheckCase::Tensor CheckCase::add_like(const Tensor& other) {
  constexpr int64_t kAlignment = 256;  // with at least a byte between two tensors
  const Tensor tensor = {memory_.size(), other.view};
  memory_.resize(
      memory_.size() + round_up(tensor.view.size() * size_of(tensor.view.dtype) + 1, kAlignment),
      '\xff');
  return tensor;
}

CheckCase::Tensor CheckCase::add_ramp(int64_t size, float step) {
  const Tensor tensor = add(DType::float32, {size});
  for (int64_t i = 0; i < size; ++i)
    tensor.data<float>(base())[i] = step * static_cast<float>(i + 1);
  return tensor;
}

CheckCase::Tensor CheckCase::add_random(DType dtype, Shape shape, float bound) {
  const Tensor tensor = add(dtype, shape);
  draw(tensor, 0, tensor.view.size(), bound);
  return tensor;
}

CheckCase::Tensor CheckCase::add_bytes(DType dtype, Shape shape) {
  const Tensor tensor = add(dtype, shape);
  std::generate_n(tensor.data(base()), tensor.view.size() * size_of(dtype),
                  [&] { return static_cast<char>(random()); });
  return tensor;
}

void CheckCase::write(const Tensor& tensor, std::span<const float> values, int64_t first) {
  const DType dtype = tensor.view.dtype;
  cpu::write_row(
      as_one_row(tensor.data(base()) + first * size_of(dtype), dtype, std::ssize(values)), {},
      values.data(), 1);
}

void CheckCase::draw(const Tensor& tensor, int64_t first, int64_t count, float bound) {
  std::vector<float> values(count);
  for (float& value : values) value = (static_cast<float>(random() >> 15) * 0x1p-15F - 1) * bound;
  write(tensor, values, first);
}

std::vector<float> CheckCase::values_of(const Tensor& tensor, char* base) {
  std::vector<float> values(tensor.view.size());
  cpu::read_row(as_one_row(tensor.data(base), tensor.view.dtype, std::ssize(values)), {},
                values.data(), 1);
  return values;
}

std::string CheckCase::compare(const Result& result) {
  const std::vector<float> got = values_of(result.tensor, found());
  const std::vector<float> wanted = values_of(result.tensor, base());
  float largest = 0;
  float squares = 0;
  float count = 0;
  for (const float value : wanted) {
    if (!std::isfinite(value)) continue;
    largest = std::max(largest, std::abs(value));
    squares += value * value;
    ++count;
  }
  const Tolerance& tolerance = result.tolerance;
  const float limit =
      tolerance.absolute + tolerance.of_largest * largest +
      (tolerance.of_rms > 0 && count > 0 ? tolerance.of_rms * std::sqrt(squares / count) : 0);
  const auto [first, second] = std::ranges::mismatch(got, wanted, [&](float a, float b) {
    if (!std::isfinite(b)) return std::isnan(b) ? std::isnan(a) : a == b;
    if (limit == 0) return a == b && std::signbit(a) == std::signbit(b);
    return std::abs(a - b) <= limit + tolerance.of_element * std::abs(b);
  });
  if (first == got.end()) return {};
  return text("element ", first - got.begin(), " of ", result.name, " is ", *first,
              " where the CPU gives ", *second);
}

std::string CheckCase::run(const Placement& place, const CheckWork& kernel, const CheckWork& cpu) {
  found_ = memory_;
  place(found_, kernel);
  cpu(base());
  std::string fault = first_fault(results_, [&](const Result& result) {
    const std::string difference = result.name != nullptr ? compare(result) : "";
    const Tensor& tensor = result.tensor;
    std::copy_n(tensor.data(found()), tensor.view.size() * size_of(tensor.view.dtype),
                tensor.data(base()));
    return difference;
  });
  if (fault.empty() && found_ != memory_) {
    const auto [got, wanted] = std::ranges::mismatch(found_, memory_);
    fault = text("byte ", got - found_.begin(), " is ", *got & 0xff, " where the CPU gives ",
                 *wanted & 0xff);
  }
  return fault.empty() ? fault : text(fault, " (", description_, ")");
}

}  // namespace truetile::gpu
