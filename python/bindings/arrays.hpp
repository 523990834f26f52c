// Views of torch tensors and NumPy arrays.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <type_traits>
#include <vector>

#include "dlpack.hpp"
#include "truetile/errors.hpp"
#include "truetile/execution.hpp"
#include "truetile/tensor.hpp"

namespace truetile::python {

namespace nb = nanobind;

// An output is the caller's array. A fresh one is ours, so its memory needs no checks.
enum class Role : std::uint8_t { input, output, fresh };

using DTypes = std::span<const DType>;

inline constexpr std::array kFloats = {DType::float16, DType::bfloat16, DType::float32};
inline constexpr std::array kFloat32 = {DType::float32};

// Thrown, before anything is written, for a tensor that only torch's dispatcher can serve.
class NeedsDispatcher : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};

// Binds a function whose first argument is a truetile._arrays.Kind. A call that needs the
// dispatcher goes to the function of the same name in truetile.ops._stand_ins instead.
template <class Result, class... Arguments, class... Names>
void def_operation(nb::module_& module, const char* name,
                   Result (*function)(nb::handle, Arguments...), const Names&... names) {
  const auto direct_or_dispatched = [=](nb::handle kind, Arguments... arguments) -> nb::object {
    try {
      if constexpr (std::is_void_v<Result>) {
        function(kind, arguments...);
        return nb::none();
      } else {
        return function(kind, arguments...);
      }
    } catch (const NeedsDispatcher&) {
      return kind.attr("dispatch")(name, arguments...);
    }
  };
  module.def(name, direct_or_dispatched, names...);
}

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
  Fresh fresh_floats(const char* name, std::span<const std::int64_t> shape,
                     const char* dtype = nullptr);
  Fresh empty_like(const char* name, const TensorView& model, const char* dtype = nullptr);

  // On the first array's device. A narrow dtype that its library lacks becomes uint8.
  Fresh fresh(const char* name, std::span<const std::int64_t> shape, DType dtype);

  // Tells the array's library that it was changed in place.
  void mark_written(nb::handle array) const;

  // Whether the library demands the same bits on every run, as of now.
  bool must_be_deterministic() const;

  // The device's current stream, and scratch that lives as long as this object.
  Execution execution(Device device, const Settings& settings);

 private:
  nb::object empty(std::span<const std::int64_t> shape, const char* dtype) const;
  dlpack::Tensor describe(nb::handle tensor);
  std::optional<dlpack::Tensor> describe_if_plain(nb::handle tensor);
  dlpack::Tensor borrow(const char* name, nb::handle tensor, Role role);

  nb::handle kind_;
  nb::handle first_;
  nb::object type_;
  bool is_torch_;
  const dlpack::ExchangeApi* exchange_ = nullptr;
  std::vector<nb::object> kept_alive_;
};

}  // namespace truetile::python
