#include "ops/merge/api.hpp"

#include "base/text.hpp"

namespace truetile::ops {
namespace {

constexpr int64_t kMaxValueDim = 1 << 29;

Batching batching_of(const TensorList& outs) { return {outs[0].view.rank == 3}; }

// Every other tensor of a call must match the first part's output.
Layout out_layout(const TensorList& outs) {
  return {Shape(shape_of(outs[0].view)), batching_of(outs).axes(kOutAxes)};
}

Layout lse_layout(const TensorList& outs) {
  const Batching batching = batching_of(outs);
  const auto size = batching.batched(outs[0].view).shape;
  return {batching.shape({size[0], size[2], size[1]}), batching.axes(kLseAxes), DType::float32};
}

MergeProblem validate_parts(const TensorList& outs, const TensorList& lses) {
  constexpr const char* kEither =
      "(batch, queries, heads, value_dim) or (total_queries, heads, value_dim)";
  if (outs.size() == 0) fail("outs has 0 parts; 1 or more are accepted");
  if (lses.size() != outs.size()) {
    fail("lses has ", lses.size(), " parts; it must have ", outs.size(), ", like outs");
  }
  const Argument first = outs[0];
  const Batching batching = batching_of(outs);
  batching.require_tensor(first, 4, {kEither, kEither});
  require_floats(first.name, first.view.dtype);
  if (const int64_t dim = shape_of(first.view).back(); dim < 1 || dim > kMaxValueDim) {
    fail("outs[0] has value dim ", dim, "; 1 to 2^29 is accepted");
  }
  const auto like = [&](Argument part, const Layout& layout) {
    require_layout(part, layout, first);
    return batching.batched(part.view);
  };
  MergeProblem parts;
  for (std::size_t index = 0; index < outs.size(); ++index) {
    parts.push_back({like(outs[index], out_layout(outs)), like(lses[index], lse_layout(outs))});
  }
  return parts;
}

AttentionPart batched_part(const Result& out, const Result& lse, const TensorList& outs) {
  const Batching batching = batching_of(outs);
  return {batching.batched(out.argument().view), batching.batched(lse.argument().view)};
}

// Calls `work` with the tensors as back ends take them, unless they are empty.
void with_tensors(const MergeAttentionBackward& op, const MergeProblem& parts, auto work) {
  if (parts.front().out.size() == 0) return;
  std::vector<AttentionPart> gradients;
  gradients.reserve(parts.size());
  for (std::size_t index = 0; index < parts.size(); ++index) {
    gradients.push_back(
        batched_part(op.gradients[index], op.gradients[parts.size() + index], op.outs));
  }
  const Batching batching = batching_of(op.outs);
  work(MergeBackward{parts, batching.batched(op.dout.argument().view),
                     batching.batched(op.dlse.view), gradients});
}

template <class Op>
Op with_parts(std::span<const AttentionPart> parts) {
  Op op;
  for (const AttentionPart& part : parts) {
    op.outs.add("outs", part.out);
    op.lses.add("lses", part.lse);
  }
  return op;
}

}  // namespace

MergeProblem MergeAttention::validate() {
  MergeProblem parts = validate_parts(outs, lses);
  out.expect(out_layout(outs), outs[0]);
  lse.expect(lse_layout(outs), outs[0]);
  return parts;
}

void MergeAttention::cpu(const MergeProblem& problem) const {
  if (outs[0].view.size() > 0) cpu::merge_attention(problem, batched_part(out, lse, outs));
}

void MergeAttention::gpu(const MergeProblem& problem, gpu::Launches& launches) const {
  if (outs[0].view.size() > 0)
    gpu::merge_attention(problem, batched_part(out, lse, outs), launches);
}

MergeProblem MergeAttentionBackward::validate() {
  MergeProblem parts = validate_parts(outs, lses);
  names.reserve(2 * parts.size());  // the gradients point into it
  const auto add = [&](const char* name, TensorView AttentionPart::* member, const Layout& layout) {
    for (std::size_t index = 0; index < parts.size(); ++index) {
      names.push_back(TensorList::name_of(name, index));
      gradients.push_back({{.name = names.back().c_str(), .role = Role::result}});
      if (!given.empty()) gradients.back().view = given[index].*member;
      gradients.back().expect(layout, outs[0]);
    }
  };
  add("douts", &AttentionPart::out, out_layout(outs));
  add("dlses", &AttentionPart::lse, lse_layout(outs));
  dout.expect(out_layout(outs), outs[0]);
  dlse.expect(lse_layout(outs), outs[0]);
  return parts;
}

void MergeAttentionBackward::cpu(const MergeProblem& problem) const {
  with_tensors(*this, problem, cpu::merge_attention_backward);
}

void MergeAttentionBackward::gpu(const MergeProblem& problem, gpu::Launches& launches) const {
  with_tensors(*this, problem, [&](const MergeBackward& tensors) {
    gpu::merge_attention_backward(tensors, launches);
  });
}

}  // namespace truetile::ops

namespace truetile {

void merge_attention(std::span<const AttentionPart> parts, const AttentionPart& merged,
                     const Execution& execution) {
  auto op = ops::with_parts<ops::MergeAttention>(parts);
  op.out.view = merged.out;
  op.lse.view = merged.lse;
  dispatch::run(std::move(op), execution);
}

void merge_attention_backward(const MergeBackward& tensors, const Execution& execution) {
  if (!tensors.parts.empty() && tensors.gradients.size() != tensors.parts.size()) {
    fail("gradients has ", tensors.gradients.size(), " parts; it must have ", tensors.parts.size(),
         ", like parts");
  }
  auto op = ops::with_parts<ops::MergeAttentionBackward>(tensors.parts);
  op.dout.view = tensors.dout;
  op.dlse.view = tensors.dlse;
  op.given = tensors.gradients;
  dispatch::run(std::move(op), execution);
}

}  // namespace truetile
