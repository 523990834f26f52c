// The offsets of packed sequences.
#pragma once

#include "ops/checks.hpp"
#include "plan/attention_problem.hpp"

namespace truetile::ops {

// Checks all but the values of the offsets.
PackedSequences validate(const Packing& packing, const AttentionShape& shape, Argument q);

// Checks their values, if there are any. On a GPU that means waiting for the stream, so it is done
// only if the settings ask for it.
void check_offsets(const AttentionProblem& problem, Device device, const Execution& execution);

}  // namespace truetile::ops
