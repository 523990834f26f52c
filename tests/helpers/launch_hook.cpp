// Preloaded, it calls `launch_hook` before and after each kernel that truetile launches.
#include <dlfcn.h>

#include <string_view>

namespace {

using Launch = int(const void* config, void* function, void** params, void** extra);
using Lookup = void*(void* library, const char* symbol);

Launch* real_launch = nullptr;

}  // namespace

extern "C" {

void (*launch_hook)(bool launched) = nullptr;

static int hooked_launch(const void* config, void* function, void** params, void** extra) {
  if (launch_hook != nullptr) launch_hook(false);
  const int status = real_launch(config, function, params, extra);
  if (launch_hook != nullptr) launch_hook(true);
  return status;
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
void* dlsym(void* library, const char* symbol) {
  static auto* const real = reinterpret_cast<Lookup*>(dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5"));
  Dl_info caller = {};
  dladdr(__builtin_return_address(0), &caller);
  const bool ours =
      std::string_view(caller.dli_fname).find("truetile/_core") != std::string_view::npos;
  if (!ours || std::string_view(symbol) != "cuLaunchKernelEx") return real(library, symbol);
  real_launch = reinterpret_cast<Launch*>(real(library, symbol));
  return reinterpret_cast<void*>(&hooked_launch);
}

}  // extern "C"
