// The harness of every self-check. An operation gives only its cases.
#pragma once

#include <functional>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "dispatch/launches.hpp"

namespace truetile::gpu {

// Work on a case's memory, which starts at `base`.
using CheckWork = std::function<void(char* base)>;

// Does the work on `memory`: on a GPU in a self-check, and on the host where the check is tested.
using Placement = std::function<void(std::vector<char>& memory, const CheckWork& work)>;

Placement on_gpu(Launches& launches);

// How far an element may be from the CPU's: the sum of these. Without any, all NaNs count as equal.
struct Tolerance {
  float absolute = 0;
  float of_element = 0;
  float of_largest = 0;
  float of_rms = 0;
};

// One small problem, whose tensors lie in one buffer that starts as NaN. A kernel must leave in it
// what the CPU back end does, so a write that is missing or astray shows too.
class CheckCase {
 public:
  using Shape = std::initializer_list<int64_t>;

  struct Tensor {
    std::size_t offset = 0;
    TensorView view;

    template <class T = char>
    T* data(char* base) const {
      return reinterpret_cast<T*>(base + offset);
    }
    TensorView at(char* base) const {
      TensorView placed = view;
      placed.data = data(base);
      return placed;
    }
  };

  explicit CheckCase(std::string description, unsigned seed = 1)
      : random(seed), description_(std::move(description)) {}

  // All are contiguous. Random values lie within `bound`, and random bytes are of any bits.
  Tensor add(DType dtype, Shape shape);
  Tensor add_like(const Tensor& other);
  Tensor add_random(DType dtype, Shape shape, float bound = 1);
  Tensor add_bytes(DType dtype, Shape shape);
  Tensor add_ramp(int64_t size, float step);  // step, 2 step, ... in float32

  template <class T>
  Tensor add(const std::vector<T>& values) {
    const Tensor tensor =
        add(std::is_same_v<T, float> ? DType::float32 : DType::int32, {std::ssize(values)});
    std::ranges::copy(values, tensor.data<T>(base()));
    return tensor;
  }

  // From element `first` on.
  void write(const Tensor& tensor, std::span<const float> values, int64_t first = 0);
  void draw(const Tensor& tensor, int64_t first, int64_t count, float bound = 1);

  // Every other byte must be the CPU's.
  void expect(const char* name, const Tensor& result, Tolerance tolerance) {
    results_.push_back({name, result, tolerance});
  }
  void ignore(const Tensor& result) { results_.push_back({nullptr, result}); }

  // Says how the results differ; empty if they do not.
  std::string run(const Placement& place, const CheckWork& kernel, const CheckWork& cpu);

  // The memory as it is set up, and as the kernel left it.
  char* base() { return memory_.data(); }
  char* found() { return found_.data(); }

  static std::vector<float> values_of(const Tensor& tensor, char* base);

  std::minstd_rand random;

 private:
  struct Result {
    const char* name;
    Tensor tensor;
    Tolerance tolerance;
  };

  std::string compare(const Result& result);

  std::string description_;
  std::vector<char> memory_;
  std::vector<char> found_;
  std::vector<Result> results_;
};

// What `check(each)` says of the first of the cases that fails.
template <class Cases>
std::string first_fault(const Cases& cases, auto check) {
  for (const auto& each : cases) {
    if (std::string fault = check(each); !fault.empty()) return fault;
  }
  return {};
}

// An AuxiliaryKernel's self-check, in which `kCheck` takes `kLaunch` for its back end.
template <auto kCheck, auto kLaunch>
std::string check_on_gpu(Launches& launches) {
  return kCheck(on_gpu(launches), [&](const auto&... call) { kLaunch(call..., launches); });
}

}  // namespace truetile::gpu
