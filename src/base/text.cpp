#include "base/text.hpp"

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <utility>

namespace truetile {
namespace {

std::mutex handler_mutex;

WarningHandler& warning_handler() {
  static WarningHandler handler = [](const std::string& message) {
    std::fprintf(stderr, "truetile: %s\n", message.c_str());
  };
  return handler;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << name_of(dtype); }

std::ostream& operator<<(std::ostream& stream, Device device) {
  return device.is_cuda() ? stream << "cuda:" << device.index : stream << "cpu";
}

std::ostream& operator<<(std::ostream& stream, std::span<const std::int64_t> sizes) {
  stream << '(';
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    stream << (axis > 0 ? ", " : "") << sizes[axis];
  }
  return stream << (sizes.size() == 1 ? ",)" : ")");
}

std::string shell_quoted(std::string_view word) {
  constexpr std::string_view kPlain =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_@%+=:,./-";
  if (!word.empty() && word.find_first_not_of(kPlain) == word.npos) return std::string(word);
  std::string quoted = "'";
  for (const char letter : word) quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
  return quoted + "'";
}

WarningHandler set_warning_handler(WarningHandler handler) {
  const std::scoped_lock lock(handler_mutex);
  return std::exchange(warning_handler(), std::move(handler));
}

void warn(const std::string& message) {
  const std::scoped_lock lock(handler_mutex);
  if (warning_handler()) warning_handler()(message);
}

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

}  // namespace truetile
