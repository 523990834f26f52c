// The small, awkward problems on which an attention kernel proves itself.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "ops/attention/problem.hpp"
#include "plan/catalogue.hpp"
#include "runtime/stream.hpp"

namespace truetile::cuda {

class AttentionTrial {
 public:
  using Forward =
      std::function<void(const AttentionProblem&, const AttentionInputs&, const AttentionOutputs&)>;
  using Backward = std::function<void(const AttentionProblem&, const AttentionBackward&)>;

  // What the problem will be given, wherever it runs.
  struct Extras {
    bool sinks = false;
    bool alibi = false;
    bool residual = false;
    std::vector<int> query_offsets = {};  // of a packed batch
    std::vector<int> key_offsets = {};
  };

  struct Compared {
    bool dq = true;
    bool dk_and_dv = true;
  };

  AttentionTrial(const AttentionProblem& problem, Extras extras);

  // Each says how the back end's results differ from those of the CPU; empty if they do not.
  // With no stream, the back end gets host memory.
  std::string check_forward(runtime::Stream* stream, const Forward& backend);
  std::string check_backward(runtime::Stream* stream, Compared compared, const Backward& backend);

 private:
  using Halves = std::vector<std::uint16_t>;
  using Bytes = std::vector<std::uint8_t>;
  using Floats = std::vector<float>;

  struct Results {
    Halves out;
    Floats lse;
    Bytes residual;
  };

  struct Gradients {
    Halves dq;
    Halves dk;
    Halves dv;
    Floats dsinks;
  };

  class Call;

  Results run_forward(runtime::Stream* stream, const Forward& backend);
  Gradients run_backward(runtime::Stream* stream, Results& results, const Backward& backend);
  std::string check_residual(const Results& results) const;
  std::string in_context(const std::string& fault) const;

  AttentionProblem problem_;
  Extras extras_;
  Halves q_;
  Halves k_;
  Halves v_;
  Halves dout_;
  Floats dlse_;
  Floats sinks_;
  Floats slopes_;
  std::vector<kernels::u64> seed_ = {0x8765432112345678};
};

std::vector<AttentionTrial> forward_trials(const plan::ForwardKernel& kernel);
std::vector<AttentionTrial> backward_trials(const plan::BackwardKernel& kernel);

}  // namespace truetile::cuda
