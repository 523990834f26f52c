// The small, awkward problems on which an attention kernel proves itself.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "plan/attention_problem.hpp"
#include "plan/catalogue.hpp"
#include "runtime/stream.hpp"

namespace truetile::cuda {

class AttentionTrial {
 public:
  using Backend =
      std::function<void(const AttentionProblem&, const AttentionInputs&, const AttentionOutputs&)>;

  // `problem` lacks its head tables; the trial supplies those that are asked for.
  AttentionTrial(const AttentionProblem& problem, bool sinks, bool alibi);

  // Each says how the back end's result differs from that of the CPU; empty if it does not.
  std::string run_on_gpu(runtime::Stream& stream, const Backend& backend);
  std::string run_on_host(const Backend& backend);

 private:
  struct Results {
    std::vector<std::uint16_t> out;
    std::vector<float> lse;
  };

  // `place` maps a host buffer to the address that the back end should use for it.
  template <class Place>
  AttentionOutputs run(const Backend& backend, Results& results, Place place);

  Results poisoned_results() const;
  std::string judge(const Results& results);

  AttentionProblem problem_;
  std::vector<std::uint16_t> q_;
  std::vector<std::uint16_t> k_;
  std::vector<std::uint16_t> v_;
  std::vector<float> sinks_;
  std::vector<float> slopes_;
};

std::vector<AttentionTrial> forward_trials(const plan::ForwardConfig& config);

}  // namespace truetile::cuda
