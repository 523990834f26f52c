#include "runtime/shared_library.hpp"

#include <dlfcn.h>
#include <link.h>

#include "base/text.hpp"

namespace truetile::runtime {

SharedLibrary::SharedLibrary(void* handle) : handle_(handle) {
  link_map* map = nullptr;
  if (dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0) path_ = map->l_name;
}

std::optional<SharedLibrary> SharedLibrary::open(Names names, std::string& errors) {
  for (const char* name : names) {
    if (void* handle = dlopen(name, RTLD_LAZY | RTLD_LOCAL)) return SharedLibrary(handle);
    errors += text(errors.empty() ? "" : "; ", dlerror());
  }
  return std::nullopt;
}

std::optional<SharedLibrary> SharedLibrary::already_loaded(Names names) {
  for (const char* name : names) {
    if (void* handle = dlopen(name, RTLD_LAZY | RTLD_NOLOAD)) return SharedLibrary(handle);
  }
  return std::nullopt;
}

bool SharedLibrary::has(const char* symbol) const { return dlsym(handle_, symbol) != nullptr; }

void* SharedLibrary::address_of(const char* symbol) const {
  void* const address = dlsym(handle_, symbol);
  if (address == nullptr) {
    fail<Unsupported>(path_, " has no function ", symbol, "; CUDA 12 or newer is needed");
  }
  return address;
}

}  // namespace truetile::runtime
