#pragma once

#include <optional>
#include <string>

namespace truetile::runtime {

// A dlopen'd library. It stays loaded until the process ends.
class SharedLibrary {
 public:
  using Names = std::initializer_list<const char*>;

  // Each gives the first that it can. The loader's complaints are appended to `errors`.
  static std::optional<SharedLibrary> open(Names names, std::string& errors);
  static std::optional<SharedLibrary> already_loaded(Names names);

  const std::string& path() const { return path_; }
  bool has(const char* symbol) const;
  void* address_of(const char* symbol) const;

  template <class Function>
  void bind(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(address_of(symbol));
  }

 private:
  explicit SharedLibrary(void* handle);

  void* handle_;
  std::string path_;
};

}  // namespace truetile::runtime
