#include "arrays.hpp"

#include <algorithm>
#include <array>
#include <memory>
#include <string>
#include <utility>

namespace truetile::python {
namespace {

using ops::DTypes;

// The names that every call looks up. Making each string anew would cost more than the lookup.
struct Attributes {
  nb::handle empty = PyUnicode_InternFromString("empty");
  nb::handle empty_makes_scratch = PyUnicode_InternFromString("empty_makes_scratch");
  nb::handle mark_written = PyUnicode_InternFromString("mark_written");
  nb::handle must_be_deterministic = PyUnicode_InternFromString("must_be_deterministic");
  std::array<nb::handle, static_cast<std::size_t>(DType::boolean) + 1> dtypes;

  Attributes() {
    for (std::size_t index = 0; index < dtypes.size(); ++index) {
      dtypes[index] =
          PyUnicode_InternFromString(std::string(name_of(static_cast<DType>(index))).c_str());
    }
  }
};

const Attributes& attributes() {
  static const Attributes interned;
  return interned;
}

// Each tensor of a call gets four of these, which makes nanobind's own checks worth skipping.
nb::object invoke(nb::handle method, nb::handle self) {
  PyObject* const argument = self.ptr();
  PyObject* const result = PyObject_Vectorcall(method.ptr(), &argument, 1, nullptr);
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

// A storage may have been freed or shrunk under its views, as FSDP does. That of a zero tensor or
// of a wrapper has a size but no address, which leaves a view of it with its bare offset.
bool lies_in_storage(const Library& torch, nb::handle tensor, const dlpack::Tensor& described) {
  std::int64_t elements = 1;
  for (int axis = described.rank - 1; axis >= 0; --axis) {
    const std::int64_t size = described.shape[axis];
    if (size == 0) return true;
    elements += (size - 1) * (described.strides != nullptr ? described.strides[axis] : elements);
  }
  const std::int64_t element_bytes = described.type_bits * described.type_lanes / 8;
  const auto offset = nb::cast<std::int64_t>(invoke(torch.storage_offset, tensor));
  const std::uint64_t address =
      reinterpret_cast<std::uintptr_t>(described.data) + described.byte_offset;
  if (described.data == nullptr || std::cmp_equal(address, offset * element_bytes)) return false;
  const nb::object storage = invoke(torch.untyped_storage, tensor);
  return (offset + elements) * element_bytes <=
         nb::cast<std::int64_t>(invoke(torch.nbytes, storage));
}

void require_few_axes(const char* name, int rank) {
  if (rank > TensorView::kMaxRank) {
    refuse(name, "has {} axes; at most {} are accepted", rank, TensorView::kMaxRank);
  }
}

// The first of the accepted dtypes that `matches` takes for the array's.
template <class Matches>
DType find_dtype(const char* name, nb::handle array, DTypes accepted, Matches matches) {
  if (const auto found = std::ranges::find_if(accepted, matches); found != accepted.end()) {
    return *found;
  }
  std::string names(name_of(accepted.front()));
  for (const DType dtype : accepted.subspan(1)) {
    names.append(dtype == accepted.back() ? " and " : ", ").append(name_of(dtype));
  }
  refuse(name, "has dtype {}; {} {} accepted", array.attr("dtype"), names.c_str(),
         accepted.size() == 1 ? "is" : "are");
}

bool holds(const dlpack::Tensor& tensor, DType dtype) {
  using namespace dlpack;
  constexpr std::array kCodes = {kFloat, kBfloat, kFloat, kInt,  kInt, kUint,
                                 kE4m3,  kE5m2,   kE8m0,  kE2m1, kBool};
  const int lanes = dtype == DType::float4_e2m1fn_x2 ? 2 : 1;
  return tensor.type_code == kCodes[static_cast<std::size_t>(dtype)] &&
         tensor.type_lanes == lanes && tensor.type_bits * lanes == 8 * size_of(dtype);
}

TensorView view_dlpack(const char* name, nb::handle array, DType dtype,
                       const dlpack::Tensor& tensor) {
  TensorView view = {.dtype = dtype};
  if (tensor.device_type == dlpack::kCuda) {
    view.device = Device::cuda(tensor.device_index);
  } else if (tensor.device_type != dlpack::kCpu && tensor.device_type != dlpack::kPinnedCpu) {
    refuse(name, "is on {}; the CPU and NVIDIA GPUs are accepted", array.attr("device"));
  }
  require_few_axes(name, tensor.rank);
  view.data =
      tensor.data != nullptr ? static_cast<char*>(tensor.data) + tensor.byte_offset : nullptr;
  view.rank = tensor.rank;
  std::int64_t contiguous_stride = 1;
  for (int axis = view.rank - 1; axis >= 0; contiguous_stride *= view.shape[axis--]) {
    view.shape[axis] = tensor.shape[axis];
    view.strides[axis] = tensor.strides != nullptr ? tensor.strides[axis] : contiguous_stride;
  }
  return view;
}

DType numpy_dtype(const char* name, nb::handle array, DTypes accepted) {
  const nb::object dtype = array.attr("dtype");
  const auto scalar = nb::borrow<nb::str>(dtype.attr("type").attr("__name__"));
  // NumPy has a second 64-bit integer, under the name of its C type. Before 2.0 its bool is bool_.
  const std::string_view spelled = scalar.c_str();
  const std::string_view wanted = spelled == "longlong" ? name_of(DType::int64)
                                  : spelled == "bool_"  ? name_of(DType::boolean)
                                                        : spelled;
  return find_dtype(name, array, accepted, [&](DType known) {
    return name_of(known) == wanted && nb::cast<bool>(dtype.attr("isnative"));
  });
}

TensorView view_numpy(const char* name, nb::handle array, DType dtype, bool is_written) {
  TensorView view = {.dtype = dtype};
  // Asking for no format lets NumPy export dtypes that the buffer protocol cannot name.
  Py_buffer buffer;
  if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_STRIDES) != 0) throw nb::python_error();
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> owner(&buffer, PyBuffer_Release);
  if (is_written && buffer.readonly != 0) {
    refuse(name, "is read-only; a writable array is accepted");
  }
  require_few_axes(name, buffer.ndim);
  view.data = buffer.buf;
  view.rank = buffer.ndim;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (buffer.shape[axis] > 1 && buffer.strides[axis] % buffer.itemsize != 0) {
      refuse(name, "has byte strides {}; multiples of its item size are accepted",
             array.attr("strides"));
    }
    view.shape[axis] = buffer.shape[axis];
    view.strides[axis] = buffer.strides[axis] / buffer.itemsize;
  }
  return view;
}

}  // namespace

Library::Library(nb::object python)
    : object(std::move(python)),
      type(object.attr("type")),
      parameter_type(object.attr("parameter_type")),
      is_torch(object.attr("is_torch").is(Py_True)) {
  if (const nb::object storage_type = object.attr("storage_type"); !storage_type.is_none()) {
    is_neg = type.attr("is_neg");
    storage_offset = type.attr("storage_offset");
    untyped_storage = type.attr("untyped_storage");
    nbytes = storage_type.attr("nbytes");
  }
  if (const nb::object capsule = object.attr("exchange_api"); !capsule.is_none()) {
    const auto* api =
        static_cast<const dlpack::ExchangeApi*>(nb::borrow<nb::capsule>(capsule).data());
    while (api != nullptr && api->major_version != 1) api = api->older;
    if (api != nullptr && api->borrow != nullptr) exchange = api;
  }
}

bool names_dtype(nb::handle value, DType dtype) {
  constexpr std::string_view kTorch = "torch.";
  const nb::object label = value.is_type() ? value.attr("__name__") : nb::borrow(value);
  const nb::str text(nb::handle{label});
  const std::string_view name = text.c_str();
  return name.substr(name.starts_with(kTorch) ? kTorch.size() : 0) == name_of(dtype);
}

TensorView Arrays::view(const char* name, nb::handle array, DTypes accepted, bool is_written) {
  if (!is_array(array)) {
    refuse(name, "has type {}; it must be a {}, like the first argument", nb::inst_name(array),
           nb::type_name(library_.type));
  }
  const TensorView view =
      library_.is_torch ? view_torch(name, array, accepted, is_written)
                        : view_numpy(name, array, numpy_dtype(name, array, accepted), is_written);
  if (!first_.is_valid()) {
    first_ = array;
    first_dtype_ = view.dtype;
    device_ = view.device;
  }
  if (is_written) written_.append(array);
  return view;
}

TensorView Arrays::view_torch(const char* name, nb::handle tensor, DTypes accepted,
                              bool is_written) {
  const dlpack::Tensor described = borrow(name, tensor, is_written);
  const DType dtype = find_dtype(name, tensor, accepted, [&](DType known) {
    // Without the exchange API, narrow floats are exported as bytes.
    return library_.exchange != nullptr ? holds(described, known)
                                        : names_dtype(tensor.attr("dtype"), known);
  });
  return view_dlpack(name, tensor, dtype, described);
}

dlpack::Tensor Arrays::describe(nb::handle tensor) {
  if (library_.exchange == nullptr) {
    const nb::object& capsule = kept_alive_.emplace_back(library_.object.attr("export")(tensor));
    return *static_cast<const dlpack::Tensor*>(nb::borrow<nb::capsule>(capsule).data());
  }
  dlpack::Tensor described = {};
  if (library_.exchange->borrow(tensor.ptr(), &described) != 0) throw nb::python_error();
  return described;
}

// DLPack describes any tensor as if its values lay in memory. This is the quick proof that they do.
std::optional<dlpack::Tensor> Arrays::describe_if_plain(nb::handle tensor) {
  const nb::handle type = tensor.type();
  if (!library_.is_neg.is_valid()) return std::nullopt;
  if (!type.is(library_.type) && !type.is(library_.parameter_type)) return std::nullopt;
  try {
    if (invoke(library_.is_neg, tensor).is(Py_True)) return std::nullopt;
    const dlpack::Tensor described = describe(tensor);
    return lies_in_storage(library_, tensor, described) ? std::optional(described) : std::nullopt;
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return std::nullopt;
  }
}

dlpack::Tensor Arrays::borrow(const char* name, nb::handle tensor, bool is_written) {
  if (const auto described = describe_if_plain(tensor)) return *described;
  const nb::object resolved =
      library_.object.attr("resolve")(name, tensor, is_written, may_dispatch_);
  if (resolved.is_none()) throw NeedsDispatcher();
  kept_alive_.push_back(resolved);
  try {
    return describe(resolved);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    refuse(name, "exposes no memory ({}); a dense tensor on the CPU or an NVIDIA GPU is accepted",
           nb::str(error.value()).attr("partition")("\n")[0]);
  }
}

nb::object Arrays::empty(std::span<const std::int64_t> shape, DType dtype) const {
  nb::list sizes;
  for (const std::int64_t size : shape) sizes.append(size);
  const auto make = library_.object.attr(attributes().empty);
  if (dtype == first_dtype_) return make(first_, sizes);
  return make(first_, sizes, attributes().dtypes.at(static_cast<std::size_t>(dtype)));
}

nb::object Arrays::make(ops::Result& result) {
  if (!result.to_make) return nb::none();
  const char* const name = result.field.name;
  const DType dtype = result.to_make->dtype;
  nb::object array = empty(result.to_make->shape.span(), dtype);
  result.view = library_.is_torch ? view_dlpack(name, array, dtype, describe(array))
                                  : view_numpy(name, array, dtype, true);
  return array;
}

void Arrays::mark_written() const {
  if (nb::len(written_) > 0) library_.object.attr(attributes().mark_written)(written_);
}

bool Arrays::must_be_deterministic() const {
  return library_.object.attr(attributes().must_be_deterministic)().is(Py_True);
}

Execution Arrays::execution(const Settings& settings) {
  Execution execution = {.settings = settings};
  if (!device_.is_cuda()) return execution;
  if (library_.exchange == nullptr) {
    execution.stream = PyLong_AsVoidPtr(library_.object.attr("stream")(first_).ptr());
  } else if (library_.exchange->current_stream(dlpack::kCuda, device_.index, &execution.stream) !=
             0) {
    throw nb::python_error();
  }
  const bool exchanges = library_.exchange != nullptr && library_.exchange->allocate != nullptr &&
                         !library_.object.attr(attributes().empty_makes_scratch).is(Py_True);
  execution.scratch = [this, exchanges](std::size_t wanted) {
    // An empty tensor has no address.
    const auto bytes = std::max<std::int64_t>(static_cast<std::int64_t>(wanted), 1);
    void* const memory = exchanges ? scratch_by_exchange(bytes) : nullptr;
    return memory != nullptr ? memory : scratch_by_python(bytes);
  };
  return execution;
}

// From the same allocator, without the GIL or a Python object. Null if that fails, since only an
// attempt through Python can raise the library's own class of error.
void* Arrays::scratch_by_exchange(std::int64_t bytes) {
  dlpack::Tensor like = {.device_type = dlpack::kCuda,
                         .device_index = device_.index,
                         .rank = 1,
                         .type_code = dlpack::kUint,
                         .type_bits = 8,
                         .type_lanes = 1,
                         .shape = &bytes};
  auto& owner = scratch_.emplace_back();
  dlpack::ManagedTensor* made = nullptr;
  const auto ignore = [](void*, const char*, const char*) {};
  if (library_.exchange->allocate(&like, &made, nullptr, ignore) != 0) return nullptr;
  owner.reset(made);
  return static_cast<char*>(made->tensor.data) + made->tensor.byte_offset;
}

void* Arrays::scratch_by_python(std::int64_t bytes) {
  const nb::gil_scoped_acquire locked;
  const nb::object memory = empty({&bytes, 1}, DType::uint8);
  kept_alive_.push_back(memory);
  return describe(memory).data;
}

}  // namespace truetile::python
