// Views of torch tensors and NumPy arrays.
#pragma once

#include <optional>
#include <vector>

#include "dispatch/operation.hpp"
#include "dlpack.hpp"
#include "module.hpp"

namespace truetile::python {

// Thrown, before anything is written, for a tensor that only torch's dispatcher can serve.
struct NeedsDispatcher : std::exception {};

// A truetile._arrays.Library, and what every call would look up in it.
struct Library {
  explicit Library(nb::object python);

  nb::object object;
  nb::object type;
  nb::object parameter_type;
  bool is_torch;
  const dlpack::ExchangeApi* exchange = nullptr;

  // Unbound methods of torch's tensors and storages.
  nb::object is_neg;
  nb::object storage_offset;
  nb::object untyped_storage;
  nb::object nbytes;
};

// A dtype is given by its name, as a dtype of torch or NumPy, or as a scalar type of NumPy.
bool names_dtype(nb::handle value, DType dtype);

// The arrays of one call. The first that is viewed decides where new ones lie.
class Arrays {
 public:
  Arrays(const Library& library, bool may_dispatch)
      : library_(library), may_dispatch_(may_dispatch) {}

  bool is_array(nb::handle value) const { return nb::isinstance(value, library_.type); }

  TensorView view(const char* name, nb::handle array, ops::DTypes accepted,
                  bool is_written = false);

  // Makes the array of a result, and gives the result its view. A narrow dtype that the library
  // lacks becomes uint8.
  nb::object make(ops::Result& result);

  // Tells the library which of the caller's arrays were changed in place.
  void mark_written() const;

  // Whether the library demands the same bits on every run, as of now.
  bool must_be_deterministic() const;

  // The device's current stream, and scratch that lives as long as this object.
  Execution execution(const Settings& settings);

 private:
  nb::object empty(std::span<const std::int64_t> shape, DType dtype) const;
  dlpack::Tensor describe(nb::handle tensor);
  std::optional<dlpack::Tensor> describe_if_plain(nb::handle tensor);
  dlpack::Tensor borrow(const char* name, nb::handle tensor, bool is_written);
  TensorView view_torch(const char* name, nb::handle tensor, ops::DTypes accepted, bool is_written);

  const Library& library_;
  bool may_dispatch_;
  nb::handle first_;
  DType first_dtype_ = {};
  Device device_;
  nb::list written_;
  std::vector<nb::object> kept_alive_;
};

}  // namespace truetile::python
