// Views of torch tensors and NumPy arrays. Nothing here ever copies one.
#pragma once

#include <nanobind/nanobind.h>

#include <initializer_list>
#include <optional>
#include <vector>

#include "dlpack.hpp"
#include "truetile/execution.hpp"
#include "truetile/tensor.hpp"

namespace truetile::python {

namespace nb = nanobind;

// The arrays of one call, all of the same kind as the first.
class Arrays {
 public:
  // `kind` is the first array's truetile._arrays.Kind.
  Arrays(nb::handle kind, nb::handle first);

  TensorView input(const char* name, nb::handle array);
  std::optional<TensorView> optional_input(const char* name, nb::handle array);
  TensorView output(const char* name, nb::handle array);

  // On the first array's device, and of its dtype unless one is named.
  nb::object empty(std::initializer_list<std::int64_t> shape, const char* dtype = nullptr) const;

  // The device's current stream, and scratch that lives as long as this object.
  Execution execution(Device device, const Settings& settings);

 private:
  TensorView view(const char* name, nb::handle array, bool writable);
  dlpack::Tensor borrow(const char* name, nb::handle tensor);

  nb::handle kind_;
  nb::handle first_;
  nb::object type_;
  bool is_torch_;
  const dlpack::ExchangeApi* exchange_ = nullptr;
  std::vector<nb::object> kept_alive_;
};

}  // namespace truetile::python
