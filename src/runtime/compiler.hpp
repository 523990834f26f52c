#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "runtime/shared_library.hpp"
#include "truetile/errors.hpp"

namespace truetile::runtime {

// A translation unit, which may include the files of sources().
struct Program {
  std::string source;
  std::vector<std::string> flags;
  bool ptx = false;  // the flags name a virtual architecture
};

struct Compiled {
  std::string image;
  std::string log;
};

class CompileError : public Error {
 public:
  using Error::Error;
};

// NVRTC.
class Compiler {
 public:
  using Locator = std::function<std::optional<std::string>()>;

  // Loads it on first use. Throws Unsupported if there is none.
  static const Compiler& get();
  static void set_locator(Locator locate);

  const std::string& path() const { return library_.path(); }

  // With the build number, such as "13.0.88".
  const std::string& version() const { return version_; }

  // In rising order.
  std::vector<int> architectures() const;

  Compiled compile(const Program& program) const;

 private:
  explicit Compiler(SharedLibrary library);

  SharedLibrary library_;
  std::string version_;
};

// Everything that the result of compiling depends on.
std::string cache_key(const std::string& compiler_version, const Program& program);

}  // namespace truetile::runtime
