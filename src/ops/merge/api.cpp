#include <array>
#include <string>
#include <vector>

#include "base/checks.hpp"
#include "base/float_mode.hpp"
#include "base/text.hpp"
#include "cuda/merge.hpp"
#include "ops/merge/problem.hpp"
#include "truetile/merge.hpp"

namespace truetile {
namespace {

using ops::Argument;

constexpr std::int64_t kMaxValueDim = 1 << 29;

// A list of parts as the arguments outs[0], lses[0], outs[1] and so on.
class NamedParts {
 public:
  NamedParts(std::span<const AttentionPart> parts, const char* outs, const char* lses) {
    names_.reserve(2 * parts.size());  // the arguments point into it
    for (std::size_t index = 0; index < parts.size(); ++index) {
      const std::string subscript = '[' + std::to_string(index) + ']';
      arguments.push_back({names_.emplace_back(outs + subscript).c_str(), parts[index].out});
      arguments.push_back({names_.emplace_back(lses + subscript).c_str(), parts[index].lse});
    }
  }

  std::vector<Argument> arguments;

 private:
  std::vector<std::string> names_;
};

// The first part's output, which every other tensor of a call must match.
class Model {
 public:
  explicit Model(std::span<const AttentionPart> parts)
      : first_{"outs[0]", first_out(parts)}, batching_{first_.view.rank == 3} {
    constexpr const char* kEither =
        "(batch, queries, heads, value_dim) or (total_queries, heads, value_dim)";
    batching_.require_tensor(first_, 4, {kEither, kEither});
    ops::require_floats(first_.name, first_.view.dtype);
    shape_ = batching_.batched(first_.view).shape;
    if (shape_[3] < 1 || shape_[3] > kMaxValueDim) {
      fail("outs[0] has value dim ", shape_[3], "; 1 to 2^29 is accepted");
    }
  }

  void require_like_out(Argument out) const {
    batching_.require_shape(out, {shape_[0], shape_[1], shape_[2], shape_[3]}, ops::kOutAxes);
    ops::require_same_dtype(out, first_);
    ops::require_same_device(out, first_);
  }

  void require_like_lse(Argument lse) const {
    batching_.require_shape(lse, {shape_[0], shape_[2], shape_[1]}, ops::kLseAxes);
    ops::require_float32(lse);
    ops::require_same_device(lse, first_);
  }

  // Takes pairs of an output and its LSE, and returns them as back ends take them.
  std::vector<AttentionPart> validate(std::span<const Argument> pairs) const {
    std::vector<AttentionPart> parts;
    for (std::size_t index = 0; index < pairs.size(); index += 2) {
      const Argument out = pairs[index];
      const Argument lse = pairs[index + 1];
      require_like_out(out);
      require_like_lse(lse);
      parts.push_back({batching_.batched(out.view), batching_.batched(lse.view)});
    }
    return parts;
  }

  ops::Batching batching() const { return batching_; }

 private:
  static const TensorView& first_out(std::span<const AttentionPart> parts) {
    if (parts.empty()) fail("outs has 0 parts; 1 or more are accepted");
    return parts.front().out;
  }

  Argument first_;
  ops::Batching batching_;
  std::array<std::int64_t, TensorView::kMaxRank> shape_;
};

}  // namespace

void merge_attention(std::span<const AttentionPart> parts, const AttentionPart& merged,
                     const Execution& execution) {
  const Model model(parts);
  const NamedParts inputs(parts, "outs", "lses");
  const std::array outputs = {Argument{"out", merged.out}, Argument{"lse", merged.lse}};
  const std::vector<AttentionPart> sources = model.validate(inputs.arguments);
  const AttentionPart result = model.validate(outputs).front();
  ops::require_own_memory(outputs, inputs.arguments);
  if (result.out.size() == 0) return;
  if (result.out.device.is_cuda()) {
    cuda::merge_attention(sources, result, execution);
  } else {
    in_default_float_mode([&] { cpu::merge_attention(sources, result); });
  }
}

void merge_attention_backward(const MergeBackward& tensors, const Execution& execution) {
  const Model model(tensors.parts);
  if (tensors.gradients.size() != tensors.parts.size()) {
    fail("gradients has ", tensors.gradients.size(), " parts; it must have ", tensors.parts.size(),
         ", like parts");
  }
  NamedParts inputs(tensors.parts, "outs", "lses");
  const NamedParts outputs(tensors.gradients, "douts", "dlses");
  const std::vector<AttentionPart> parts = model.validate(inputs.arguments);
  const std::vector<AttentionPart> gradients = model.validate(outputs.arguments);
  model.require_like_out(inputs.arguments.emplace_back(Argument{"dout", tensors.dout}));
  if (tensors.dlse) {
    model.require_like_lse(inputs.arguments.emplace_back(Argument{"dlse", *tensors.dlse}));
  }
  ops::require_own_memory(outputs.arguments, inputs.arguments);
  if (tensors.dout.size() == 0) return;
  const MergeBackward batched = {parts, model.batching().batched(tensors.dout),
                                 model.batching().batched(tensors.dlse), gradients};
  if (tensors.dout.device.is_cuda()) {
    cuda::merge_attention_backward(batched, execution);
  } else {
    in_default_float_mode([&] { cpu::merge_attention_backward(batched); });
  }
}

}  // namespace truetile
