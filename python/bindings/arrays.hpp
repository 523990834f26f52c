// Views of torch tensors and NumPy arrays. Nothing here ever copies one.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "dlpack.hpp"
#include "truetile/execution.hpp"
#include "truetile/tensor.hpp"

namespace truetile::python {

namespace nb = nanobind;

enum class Role : std::uint8_t { input, output };

using DTypes = std::span<const DType>;

inline constexpr std::array kFloats = {DType::float16, DType::bfloat16, DType::float32};
inline constexpr std::array kFloat32 = {DType::float32};

// An array that was made for a result.
struct Fresh {
  nb::object array;
  TensorView view;
};

// The arrays of one call, all of the same kind as the first.
class Arrays {
 public:
  // `kind` is the first array's truetile._arrays.Kind.
  Arrays(nb::handle kind, nb::handle first);

  bool is_array(nb::handle value) const { return nb::isinstance(value, type_); }

  TensorView view(const char* name, nb::handle array, DTypes accepted, Role role);
  TensorView input(const char* name, nb::handle array, DTypes accepted = kFloats);
  std::optional<TensorView> optional_input(const char* name, nb::handle array,
                                           DTypes accepted = kFloats);
  TensorView output(const char* name, nb::handle array, DTypes accepted = kFloats);
  TensorView indices(const char* name, nb::handle array);
  std::optional<TensorView> optional_indices(const char* name, nb::handle array);

  // On the first array's device, and of its dtype unless one is named.
  nb::object empty(std::span<const std::int64_t> shape, const char* dtype = nullptr) const;
  Fresh empty_like(const char* name, const TensorView& model, const char* dtype = nullptr);

  // On the first array's device. A narrow dtype that its library lacks becomes uint8.
  Fresh fresh(const char* name, std::span<const std::int64_t> shape, DType dtype);

  // Tells the array's library that it was changed in place.
  void mark_written(nb::handle array) const;

  // The device's current stream, and scratch that lives as long as this object.
  Execution execution(Device device, const Settings& settings);

 private:
  dlpack::Tensor borrow(const char* name, nb::handle tensor);

  nb::handle kind_;
  nb::handle first_;
  nb::object type_;
  bool is_torch_;
  const dlpack::ExchangeApi* exchange_ = nullptr;
  std::vector<nb::object> kept_alive_;
};

}  // namespace truetile::python
