#include "arrays.hpp"

#include <algorithm>
#include <array>
#include <memory>

#include "values.hpp"

namespace truetile::python {
namespace {

void require_few_axes(const char* name, int rank) {
  if (rank > TensorView::kMaxRank) refuse(name, "has {} axes; at most 4 are accepted", rank);
}

struct KnownDType {
  DType dtype;
  int dlpack_code;
};

constexpr std::array<KnownDType, 5> kDTypes = {{{DType::bfloat16, dlpack::kBfloat},
                                                {DType::float16, dlpack::kFloat},
                                                {DType::float32, dlpack::kFloat},
                                                {DType::int32, dlpack::kInt},
                                                {DType::int64, dlpack::kInt}}};

// The first dtype that suits the role and that `matches` takes for the array's.
template <class Matches>
DType find_dtype(const char* name, nb::handle array, Role role, Matches matches) {
  const bool integers = role == Role::indices;
  for (const KnownDType& known : kDTypes) {
    if ((known.dlpack_code == dlpack::kInt) == integers && matches(known)) return known.dtype;
  }
  refuse(name, "has dtype {}; {} are accepted", array.attr("dtype"),
         integers ? "int32 and int64" : "float16, bfloat16 and float32");
}

TensorView view_dlpack(const char* name, nb::handle array, Role role,
                       const dlpack::Tensor& tensor) {
  TensorView view;
  view.dtype = find_dtype(name, array, role, [&](KnownDType known) {
    return tensor.type_code == known.dlpack_code && tensor.type_bits == 8 * size_of(known.dtype) &&
           tensor.type_lanes == 1;
  });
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

DType numpy_dtype(const char* name, nb::handle array, Role role) {
  const nb::object dtype = array.attr("dtype");
  const auto scalar = nb::borrow<nb::str>(dtype.attr("type").attr("__name__"));
  // NumPy has a second 64-bit integer, under the name of its C type.
  const std::string_view spelled = scalar.c_str();
  const std::string_view wanted = spelled == "longlong" ? name_of(DType::int64) : spelled;
  return find_dtype(name, array, role, [&](KnownDType known) {
    return name_of(known.dtype) == wanted && nb::cast<bool>(dtype.attr("isnative"));
  });
}

TensorView view_numpy(const char* name, nb::handle array, Role role) {
  TensorView view;
  view.dtype = numpy_dtype(name, array, role);
  // Asking for no format lets NumPy export dtypes that the buffer protocol cannot name.
  Py_buffer buffer;
  if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_STRIDES) != 0) throw nb::python_error();
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> owner(&buffer, PyBuffer_Release);
  if (role == Role::output && buffer.readonly != 0) {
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

Arrays::Arrays(nb::handle kind, nb::handle first)
    : kind_(kind),
      first_(first),
      type_(kind.attr("type")),
      is_torch_(kind.attr("is_torch").is(Py_True)) {
  if (const nb::object capsule = kind.attr("exchange_api"); !capsule.is_none()) {
    const auto* api =
        static_cast<const dlpack::ExchangeApi*>(nb::borrow<nb::capsule>(capsule).data());
    while (api != nullptr && api->major_version != 1) api = api->older;
    if (api != nullptr && api->borrow != nullptr) exchange_ = api;
  }
}

TensorView Arrays::input(const char* name, nb::handle array) {
  return view(name, array, Role::input);
}

TensorView Arrays::output(const char* name, nb::handle array) {
  return view(name, array, Role::output);
}

TensorView Arrays::indices(const char* name, nb::handle array) {
  return view(name, array, Role::indices);
}

std::optional<TensorView> Arrays::optional_input(const char* name, nb::handle array) {
  return array.is_none() ? std::nullopt : std::optional(input(name, array));
}

TensorView Arrays::view(const char* name, nb::handle array, Role role) {
  if (!nb::isinstance(array, type_)) {
    refuse(name, "has type {}; it must be a {}, like the first argument", nb::inst_name(array),
           nb::type_name(type_));
  }
  return is_torch_ ? view_dlpack(name, array, role, borrow(name, array))
                   : view_numpy(name, array, role);
}

dlpack::Tensor Arrays::borrow(const char* name, nb::handle tensor) {
  try {
    // DLPack would drop the pending negation.
    if (tensor.attr("is_neg")().is(Py_True)) {
      refuse(name, "is a lazily negated view; the result of its resolve_neg() is accepted");
    }
    if (exchange_ == nullptr) {
      const nb::object& capsule = kept_alive_.emplace_back(kind_.attr("export")(tensor));
      return *static_cast<const dlpack::Tensor*>(nb::borrow<nb::capsule>(capsule).data());
    }
    dlpack::Tensor borrowed = {};
    if (exchange_->borrow(tensor.ptr(), &borrowed) != 0) throw nb::python_error();
    return borrowed;
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    refuse(name, "exposes no memory ({}); a dense tensor on the CPU or an NVIDIA GPU is accepted",
           nb::str(error.value()).attr("partition")("\n")[0]);
  }
}

nb::object Arrays::empty(std::span<const std::int64_t> shape, const char* dtype) const {
  nb::list sizes;
  for (const std::int64_t size : shape) sizes.append(size);
  const nb::object make = kind_.attr("empty");
  return dtype != nullptr ? make(first_, sizes, dtype) : make(first_, sizes);
}

Fresh Arrays::empty_like(const char* name, const TensorView& model, const char* dtype) {
  const nb::object array = empty(std::span(model.shape).first(model.rank), dtype);
  return {array, output(name, array)};
}

void Arrays::mark_written(nb::handle array) const { kind_.attr("mark_written")(array); }

Execution Arrays::execution(Device device, const Settings& settings) {
  Execution execution = {.settings = settings};
  if (!device.is_cuda()) return execution;
  if (exchange_ == nullptr) {
    execution.stream = PyLong_AsVoidPtr(kind_.attr("stream")(first_).ptr());
  } else if (exchange_->current_stream(dlpack::kCuda, device.index, &execution.stream) != 0) {
    throw nb::python_error();
  }
  execution.scratch = [this](std::size_t bytes) {
    const nb::gil_scoped_acquire locked;
    // An empty tensor has no address.
    const std::array shape = {std::max<std::int64_t>(static_cast<std::int64_t>(bytes), 1)};
    const nb::object memory = empty(shape, "uint8");
    kept_alive_.push_back(memory);
    return borrow("scratch", memory).data;
  };
  return execution;
}

}  // namespace truetile::python
