// Views of torch tensors and NumPy arrays.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "dispatch/operation.hpp"
#include "module.hpp"

// The part of DLPack's C ABI, major version 1, that the bindings read.
namespace truetile::python::dlpack {

inline constexpr int kCpu = 1;
inline constexpr int kCuda = 2;
inline constexpr int kPinnedCpu = 3;
inline constexpr int kInt = 0;
inline constexpr int kUint = 1;
inline constexpr int kFloat = 2;
inline constexpr int kBfloat = 4;
inline constexpr int kBool = 6;
inline constexpr int kE4m3 = 10;
inline constexpr int kE5m2 = 12;
inline constexpr int kE8m0 = 14;
inline constexpr int kE2m1 = 17;

struct Tensor {
  void* data;
  std::int32_t device_type;
  std::int32_t device_index;
  std::int32_t rank;
  std::uint8_t type_code;
  std::uint8_t type_bits;
  std::uint16_t type_lanes;
  const std::int64_t* shape;
  const std::int64_t* strides;  // null if contiguous
  std::uint64_t byte_offset;
};

struct ManagedTensor {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  void* owner;
  void (*deleter)(ManagedTensor* self);  // may be null
  std::uint64_t flags;
  Tensor tensor;
};

struct Release {
  void operator()(ManagedTensor* managed) const {
    if (managed->deleter != nullptr) managed->deleter(managed);
  }
};

// What a tensor type's `__dlpack_c_exchange_api__` capsule points to. Functions return 0, or set a
// Python error. `allocate` needs no GIL, and calls `report` instead.
struct ExchangeApi {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const ExchangeApi* older;
  int (*allocate)(Tensor* like, ManagedTensor** made, void* context,
                  void (*report)(void* context, const char* kind, const char* message));
  void* export_owned;
  void* import_owned;
  int (*borrow)(void* object, Tensor* tensor);  // may be null
  int (*current_stream)(std::int32_t device_type, std::int32_t device_index, void** stream);
};

}  // namespace truetile::python::dlpack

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
  void* scratch_by_exchange(std::int64_t bytes);
  void* scratch_by_python(std::int64_t bytes);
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
  std::vector<std::unique_ptr<dlpack::ManagedTensor, dlpack::Release>> scratch_;
};

}  // namespace truetile::python
