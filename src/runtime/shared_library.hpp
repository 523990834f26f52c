#pragma once

#include <optional>
#include <string>

namespace truetile::runtime {

// A dlopen'd library. It stays loaded until the process ends.
class SharedLibrary {
 public:
  // On failure, appends the loader's complaint to `errors`.
  static std::optional<SharedLibrary> open(const std::string& name, std::string& errors);
  static std::optional<SharedLibrary> already_loaded(const std::string& name);

  const std::string& path() const { return path_; }
  bool has(const char* symbol) const;

  template <class Function>
  void bind(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(address_of(symbol));
  }

 private:
  explicit SharedLibrary(void* handle);
  void* address_of(const char* symbol) const;

  void* handle_;
  std::string path_;
};

}  // namespace truetile::runtime
