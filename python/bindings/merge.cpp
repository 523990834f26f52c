#include <string>
#include <vector>

#include "arrays.hpp"
#include "calls.hpp"
#include "values.hpp"

namespace truetile::python {
namespace {

// truetile._merge has checked that the tuples have the same length, and are not empty.
std::vector<AttentionPart> view_parts(Arrays& arrays, const nb::tuple& outs,
                                      const nb::tuple& lses) {
  std::vector<AttentionPart> parts;
  for (std::size_t index = 0; index < outs.size(); ++index) {
    const std::string subscript = '[' + std::to_string(index) + ']';
    parts.push_back({arrays.input(("outs" + subscript).c_str(), outs[index]),
                     arrays.input(("lses" + subscript).c_str(), lses[index])});
  }
  return parts;
}

nb::tuple merge_forward(nb::handle kind, const nb::tuple& outs, const nb::tuple& lses) {
  Arrays arrays(kind, outs[0]);
  const std::vector<AttentionPart> parts = view_parts(arrays, outs, lses);
  const Fresh out = arrays.empty_like("out", parts.front().out);
  const Fresh lse = arrays.empty_like("lse", parts.front().lse, "float32");
  const Execution execution = arrays.execution(out.view.device, {});
  call([&] { merge_attention(parts, {out.view, lse.view}, execution); });
  return nb::make_tuple(out.array, lse.array);
}

// Returns the gradients of the outs, followed by those of the LSEs.
nb::tuple merge_backward(nb::handle kind, const nb::tuple& outs, const nb::tuple& lses,
                         nb::handle dout, nb::handle dlse) {
  Arrays arrays(kind, outs[0]);
  const std::vector<AttentionPart> parts = view_parts(arrays, outs, lses);
  std::vector<AttentionPart> gradients;
  nb::list douts;
  nb::list dlses;
  for (const AttentionPart& part : parts) {
    const Fresh out = arrays.empty_like("douts", part.out);
    const Fresh lse = arrays.empty_like("dlses", part.lse, "float32");
    gradients.push_back({out.view, lse.view});
    douts.append(out.array);
    dlses.append(lse.array);
  }
  const MergeBackward tensors = {parts, arrays.input("dout", dout),
                                 arrays.optional_input("dlse", dlse), gradients};
  const Execution execution = arrays.execution(parts.front().out.device, {});
  call([&] { merge_attention_backward(tensors, execution); });
  return nb::tuple(douts + dlses);
}

}  // namespace

void bind_merge(nb::module_& module) {
  using namespace nb::literals;
  def_operation(module, "merge_attention", merge_forward, "kind"_a, "outs"_a, "lses"_a);
  def_operation(module, "merge_attention_backward", merge_backward, "kind"_a, "outs"_a, "lses"_a,
                "dout"_a, "dlse"_a.none());
}

}  // namespace truetile::python
