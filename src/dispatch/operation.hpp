// An operation is a struct that holds the arguments and the results of one call:
//
//   kName                 its name in Python
//   kList                 optional: the function that lists its kernels, for warm and the tests
//   fields(visit)         calls visit(member, Field) for each argument, and visit(result) for each
//                         Result. The first argument is a tensor, and decides the device
//   validate()            checks the arguments, says what each Result must be; returns a problem
//   check_values(p, e)    optional: checks what only the contents of tensors can show
//   describe(p)           optional: the problem in one line, which explain needs
//   cpu(p)                computes it
//   gpu(p, launches)      launches its kernels
//
// The aliasing check, explain, the Python binding, its type stub and the torch schemas follow from
// those. src/ops/operations.hpp lists every operation.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "base/checks.hpp"
#include "base/floats.hpp"
#include "dispatch/launches.hpp"
#include "truetile/block_scaled.hpp"
#include "truetile/mask.hpp"
#include "truetile/plan.hpp"

namespace truetile::ops {

using DTypes = std::span<const DType>;

inline constexpr std::array kFloats = {DType::float16, DType::bfloat16, DType::float32};
inline constexpr std::array kFloat32 = {DType::float32};
inline constexpr std::array kIndices = {DType::int32, DType::int64};

enum class Role : std::uint8_t {
  input,
  updated,    // an argument that is written in place. Two of them may interleave
  result,     // Python always gets a new array
  out,        // a result that Python may also pass in
  requested,  // a result that Python asks for with return_<name>
};

// What errors call the parts of a BlockScaled.
struct PartNames {
  const char* data = "data";
  const char* scales = "scales";
  const char* global_scale = "global_scale";
};

struct Field {
  const char* name;
  DTypes dtypes = kFloats;  // of a tensor
  Role role = Role::input;
  const char* accepted = nullptr;  // what an error asks for in place of a bad number
  const PartNames* parts = nullptr;
};

struct Layout {
  Shape shape;
  const char* axes;
  std::optional<DType> dtype = {};  // if it is not that of `like`
  bool contiguous = false;
};

// The tensor must also lie on the device of `like`.
inline void require_layout(Argument tensor, const Layout& layout, Argument like) {
  require_shape(tensor, layout.shape, layout.axes);
  layout.dtype ? require_dtype(tensor, *layout.dtype) : require_same_dtype(tensor, like);
  require_same_device(tensor, like);
  if (layout.contiguous) require_contiguous(tensor);
}

// A tensor whose shape follows from the arguments. In a backward pass, the results of forward and
// their gradients are such tensors too, with the role of inputs.
struct Result {
  struct Blank {
    Shape shape;
    DType dtype;
  };

  Field field;
  bool wanted = true;
  std::optional<TensorView> view = {};  // the caller's, or else made after validate()
  std::optional<Blank> to_make = {};

  // Checks the caller's tensor, or notes what to make. Either lies on the device of `like`.
  void expect(const Layout& layout, Argument like) {
    if (view) return require_layout(argument(), layout, like);
    if (wanted) to_make = Blank{layout.shape, layout.dtype.value_or(like.view.dtype)};
  }

  Argument argument() const { return optional_argument(field.name, view); }
};

// The arguments name[0], name[1] and so on.
class TensorList {
 public:
  void add(const char* name, const TensorView& view) {
    names_.push_back(name_of(name, size()));
    views_.push_back(view);
  }
  static std::string name_of(const char* name, std::size_t index) {
    return std::string(name) + '[' + std::to_string(index) + ']';
  }

  std::size_t size() const { return views_.size(); }
  Argument operator[](std::size_t index) const { return {names_[index].c_str(), views_[index]}; }

 private:
  std::vector<std::string> names_;
  std::vector<TensorView> views_;
};

// scaled_mm's alpha. Unlike the scale of a cache, it may be 0 or negative.
struct Multiplier {
  std::variant<float, TensorView>& value;
};

inline std::array<Argument, 3> parts_of(const BlockScaled& tensor, PartNames names = {}) {
  return {{{names.data, tensor.data},
           {names.scales, tensor.scales},
           optional_argument(names.global_scale, tensor.global_scale)}};
}

}  // namespace truetile::ops

namespace truetile::dispatch {

template <class... Functions>
struct Overloaded : Functions... {
  using Functions::operator()...;
};
template <class... Functions>
Overloaded(Functions...) -> Overloaded<Functions...>;

template <class Op, class Function>
void for_each_result(Op& op, Function function) {
  op.fields(Overloaded{[](auto&&, const ops::Field&) {}, function});
}

// The tensors of a call by role, gathered from its fields. Results that the library made are left
// out, since they overlap nothing.
class Tensors {
 public:
  template <class Op>
  explicit Tensors(Op& op) {
    read_.reserve(kUsualCount);
    op.fields(Overloaded{[&](auto&& member, const ops::Field& field) { add(member, field); },
                         [&](ops::Result& result) {
                           if (!result.to_make) add(result.view, result.field);
                         }});
  }

  Device device() const { return read_.front().view.device; }

  // Nothing that is written may share memory with itself, or with another tensor of the call.
  void require_no_aliasing() const {
    for (std::size_t index = 0; index < updated_.size(); ++index) {
      ops::require_own_memory({&updated_[index], 1}, read_);
      for (std::size_t other = 0; other < index; ++other) {
        ops::require_no_common_element(updated_[index], updated_[other]);
      }
    }
    ops::require_own_memory(results_, read_);
    if (!updated_.empty()) ops::require_own_memory(results_, updated_);
  }

 private:
  static constexpr std::size_t kUsualCount = 20;

  void add(const TensorView& view, const ops::Field& field) {
    auto& list = field.role == ops::Role::input     ? read_
                 : field.role == ops::Role::updated ? updated_
                                                    : results_;
    list.push_back({field.name, view});
  }
  void add(const BlockScaled& tensor, const ops::Field& field) {
    for (const ops::Argument part : ops::parts_of(tensor, *field.parts)) read_.push_back(part);
  }
  void add(const Mask& mask, const ops::Field& field) {
    for (const TensorView* part : {&mask.elements, &mask.key_blocks, &mask.query_blocks})
      add(*part, field);
  }
  void add(const ops::TensorList& list, const ops::Field&) {
    for (std::size_t index = 0; index < list.size(); ++index) read_.push_back(list[index]);
  }
  void add(const ops::Multiplier& alpha, const ops::Field& field) { add(alpha.value, field); }

  template <class Value>
  void add(const std::optional<Value>& value, const ops::Field& field) {
    if (value) add(*value, field);
  }

  template <class First, class Second>
  void add(const std::variant<First, Second>& value, const ops::Field& field) {
    if (const auto* const first = std::get_if<First>(&value)) add(*first, field);
    if (const auto* const second = std::get_if<Second>(&value)) add(*second, field);
  }

  template <class Option>
  void add(const Option&, const ops::Field&) {}

  std::vector<ops::Argument> read_;
  std::vector<ops::Argument> updated_;
  std::vector<ops::Argument> results_;
};

// For a call that has been validated, and has memory for every result that it wants.
template <class Op, class Problem>
void run(Op& op, const Problem& problem, const Execution& execution) {
  const Tensors tensors(op);
  tensors.require_no_aliasing();
  if constexpr (requires { op.check_values(problem, execution); }) {
    op.check_values(problem, execution);
  }
  if (tensors.device().is_cuda()) {
    launch(tensors.device(), execution, [&](Launches& launches) { op.gpu(problem, launches); });
  } else {
    in_default_float_mode([&] { op.cpu(problem); });
  }
}

template <class Op>
void run(Op op, const Execution& execution) {
  run(op, op.validate(), execution);
}

// Gives a result that is still to be made a contiguous view, at an address that is never read.
inline void give_placeholder(ops::Result& result, Device device) {
  alignas(256) static char nowhere;
  if (!result.to_make) return;
  const ops::Shape& shape = result.to_make->shape;
  TensorView view = {&nowhere, result.to_make->dtype, device, shape.rank, shape.sizes};
  int64_t stride = 1;
  for (int axis = shape.rank - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    stride = checked_product("the size of a result", {stride, shape.sizes[axis]});
  }
  result.view = view;
}

template <class Op>
Plan explain(Op op, const TargetOverride& target, const Settings& settings) {
  const auto problem = op.validate();
  const Device device = Tensors(op).device();
  for_each_result(op, [&](ops::Result& result) { give_placeholder(result, device); });
  return record(op.describe(problem), device, target, settings,
                [&](Launches& launches) { op.gpu(problem, launches); });
}

}  // namespace truetile::dispatch
