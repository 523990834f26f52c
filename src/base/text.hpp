// Building messages.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <sstream>
#include <string>
#include <string_view>

#include "truetile/errors.hpp"
#include "truetile/tensor.hpp"

namespace truetile {

std::ostream& operator<<(std::ostream& stream, DType dtype);
std::ostream& operator<<(std::ostream& stream, Device device);
std::ostream& operator<<(std::ostream& stream, std::span<const std::int64_t> sizes);

inline std::span<const std::int64_t> shape_of(const TensorView& tensor) {
  return std::span(tensor.shape).first(tensor.rank);
}

inline std::span<const std::int64_t> strides_of(const TensorView& tensor) {
  return std::span(tensor.strides).first(tensor.rank);
}

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());
  (stream << ... << parts);
  return stream.str();
}

template <class Failure = InvalidArgument, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Failure(text(parts...));
}

// As one word of a shell command.
std::string shell_quoted(std::string_view word);

void warn(const std::string& message);

// An empty variable counts as unset.
std::optional<std::string> environment(const char* name);

}  // namespace truetile
