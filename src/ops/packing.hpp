// The offsets of packed sequences.
#pragma once

#include "ops/checks.hpp"
#include "plan/attention_problem.hpp"

namespace truetile::ops {

std::int64_t count_sequences(Argument offsets);

// The offsets are on the host.
void require_rising(Argument offsets, std::int64_t rows);

// Checks all but the values of the offsets.
PackedSequences validate(const Packing& packing, const AttentionShape& shape, Argument q);

// Checks their values, if there are any: always on the CPU, and on a GPU if the settings ask.
void check_offsets(const AttentionInputs& inputs, const Execution& execution);

}  // namespace truetile::ops
