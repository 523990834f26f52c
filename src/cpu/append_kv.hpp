#pragma once

#include <functional>
#include <span>

#include "cpu/elements.hpp"
#include "plan/append_problem.hpp"

namespace truetile::cpu {

// Along the first two axes of a tensor or a cache.
struct TokenIndex {
  std::int64_t batch;
  std::int64_t row;
};

// `change` is applied to each head's row before its scale.
void append_token(const AppendedRows& part, std::int64_t request, TokenIndex from, TokenIndex to,
                  const std::function<void(std::span<float>)>& change = {});

// The slots must be valid. Of two tokens with the same slot, the later one stays.
void append_kv(const AppendProblem& problem);

}  // namespace truetile::cpu
