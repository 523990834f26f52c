// From the arguments of an attention call to a problem that back ends can trust.
#pragma once

#include "base/checks.hpp"
#include "ops/attention/problem.hpp"

namespace truetile::ops {

inline constexpr Axes kQueryAxes = {"(batch, queries, heads, head_dim)",
                                    "(total_queries, heads, head_dim)"};

// What errors call the keys and the values.
struct KeyNames {
  const char* k = "k";
  const char* v = "v";
};

// Checks what does not depend on tensors.
AttentionProblem validate(const AttentionShape& shape, DType dtype, const AttentionOptions& options,
                          KeyNames names = {});

// Checks only the options.
AttentionProblem with_options(const AttentionShape& shape, DType dtype,
                              const AttentionOptions& options);

// A tensor of floats on the device of q, whose shape has been checked. One element serves all
// heads.
kernels::HeadTable head_table(Argument table, Argument q);

// Checks the sinks and the ALiBi slopes, which may have a row for each of the `sequences`.
void add_head_tables(AttentionProblem& problem, const AttentionOptions& options, Argument q,
                     std::int64_t sequences, const char* slope_axes);

AttentionProblem validate(const AttentionInputs& inputs, const AttentionOptions& options);

// `read` is every tensor that the call reads, with q first. `for_backward` admits more than 16
// bits.
void validate(const AttentionOutputs& outputs, const AttentionShape& shape, Batching batching,
              std::span<const Argument> read, bool for_backward = false);

void validate(const AttentionOutputs& outputs, const AttentionShape& shape,
              const AttentionInputs& inputs, const AttentionOptions& options);

void validate(const AttentionBackward& tensors, const AttentionShape& shape,
              const AttentionOptions& options);

// Valid tensors as back ends take them: a packed batch is a batch of one.
AttentionInputs batched(const AttentionInputs& inputs);
AttentionOutputs batched(const AttentionOutputs& outputs, const AttentionInputs& inputs);
AttentionBackward batched(const AttentionBackward& tensors);

// The offsets of packed sequences.

std::int64_t count_sequences(Argument offsets);

// The offsets are on the host.
void require_rising(Argument offsets, std::int64_t rows);

// Checks all but the values of the offsets.
PackedSequences validate(const Packing& packing, const AttentionShape& shape, Argument q);

// Checks their values, if there are any: always on the CPU, and on a GPU if the settings ask.
void check_offsets(const AttentionInputs& inputs, const Execution& execution);

}  // namespace truetile::ops
