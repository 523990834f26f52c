// Results must not depend on the caller's floating-point mode. torch.set_flush_denormal changes it,
// and so does loading a library that was built with -ffast-math.
#pragma once

#include <cfenv>

namespace truetile {

// While it lives, this thread and those that it starts round to nearest, keep subnormal numbers and
// trap on nothing.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&callers_); }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
  std::fenv_t callers_;
};

// Out of line, or the compiler could move arithmetic across the change of mode.
template <class Work>
[[gnu::noinline]] void in_default_float_mode(Work work) {
  const DefaultFloatMode mode;
  work();
}

}  // namespace truetile
