#pragma once

#include <cmath>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <random>
#include <string>
#include <vector>

#include "truetile/truetile.hpp"

namespace truetile {

template <class Failure = InvalidArgument, class Call>
std::string message_of(Call call) {
  try {
    call();
  } catch (const Failure& error) {
    return error.what();
  }
  return "nothing was thrown";
}

// The placement with which the CPU back end can stand in for a kernel in its self-check.
inline void on_host(std::vector<char>& memory, const std::function<void(char*)>& work) {
  work(memory.data());
}

// A float32 tensor in a buffer of its exact size, so that ASan sees any access outside it.
struct Floats {
  Floats(std::initializer_list<std::int64_t> shape, float value = NAN)
      : view(TensorView::contiguous(nullptr, DType::float32, shape)), values(view.size(), value) {
    view.data = values.data();
  }
  Floats(const Floats&) = delete;

  void randomize(std::minstd_rand& random) {
    for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random);
  }

  TensorView view;
  std::vector<float> values;
};

}  // namespace truetile
