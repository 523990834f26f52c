// What the bindings of dense, packed and paged attention share.
#pragma once

#include "arrays.hpp"
#include "truetile/attention.hpp"

namespace truetile::python {

// `values` starts with (causal, window, scale, softcap).
AttentionOptions view_options(Arrays& arrays, const nb::tuple& values, nb::handle sinks,
                              nb::handle alibi_slopes);

// The caller's `out` or a fresh one, and the LSE if it is wanted.
class AttentionResults {
 public:
  AttentionResults(Arrays& arrays, std::span<const std::int64_t> out_shape,
                   std::span<const std::int64_t> lse_shape, nb::handle out, nb::handle return_lse);

  // Packed results lack the batch axis.
  AttentionResults(Arrays& arrays, const AttentionShape& shape, bool packed, nb::handle out,
                   nb::handle return_lse);

  const AttentionOutputs& views() const { return views_; }

  // What the call returns, once they are written.
  nb::object finish() const;

 private:
  const Arrays& arrays_;
  bool in_place_;
  nb::object out_;
  nb::object lse_;
  AttentionOutputs views_;
};

}  // namespace truetile::python
