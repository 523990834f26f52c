#include "runtime/compiler.hpp"

#include <algorithm>
#include <memory>
#include <mutex>
#include <ranges>

#include "base/text.hpp"
#include "runtime/disk_cache.hpp"
#include "runtime/sources.hpp"

namespace truetile::runtime {
namespace {

constexpr SharedLibrary::Names kNvrtcNames = {"libnvrtc.so.13", "libnvrtc.so.12"};

std::mutex locator_mutex;
Compiler::Locator locator;

std::optional<std::string> ask_locator() {
  std::unique_lock lock(locator_mutex);
  const Compiler::Locator locate = locator;
  lock.unlock();
  return locate ? locate() : std::nullopt;
}

SharedLibrary find_nvrtc() {
  std::string errors;
  if (const auto chosen = environment("TRUETILE_NVRTC")) {
    if (*chosen == "none") {
      fail<Unsupported>(
          "TRUETILE_NVRTC is 'none', so nothing can be compiled; unset it, or serve with "
          "TRUETILE_WARM_DIR set to a folder from `truetile warm --output`");
    }
    if (auto library = SharedLibrary::open({chosen->c_str()}, errors)) return *library;
    fail<Unsupported>("TRUETILE_NVRTC is '", *chosen, "', which does not load (", errors,
                      "); the path of libnvrtc.so is accepted");
  }
  if (auto library = SharedLibrary::already_loaded(kNvrtcNames)) return *library;
  if (const auto located = ask_locator()) {
    if (auto library = SharedLibrary::open({located->c_str()}, errors)) return *library;
  }
  if (auto library = SharedLibrary::open(kNvrtcNames, errors)) return *library;
  fail<Unsupported>("NVRTC, which compiles the GPU kernels, was not found (", errors,
                    "); pip install 'truetile[cu13]' or 'truetile[cu12]', or set TRUETILE_NVRTC, "
                    "or set TRUETILE_WARM_DIR to a folder from `truetile warm --output`");
}

std::vector<const char*> c_strings(const auto& strings) {
  std::vector<const char*> pointers(strings.size());
  std::ranges::transform(strings, pointers.begin(),
                         [](const std::string& each) { return each.c_str(); });
  return pointers;
}

template <class... Arguments>
int call(const SharedLibrary& nvrtc, const std::string& function, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(nvrtc.address_of(function.c_str()))(arguments...);
}

std::string fetch(const SharedLibrary& nvrtc, void* program, const std::string& what) {
  std::size_t size = 0;
  int status = call(nvrtc, text("nvrtcGet", what, "Size"), program, &size);
  std::string bytes(size, '\0');
  if (status == 0) status = call(nvrtc, text("nvrtcGet", what), program, bytes.data());
  if (status != 0) fail<CompileError>("nvrtcGet", what, " failed with NVRTC error ", status);
  return bytes;
}

Compiled run_nvrtc(const SharedLibrary& nvrtc, const Program& program, const std::string& output) {
  const auto names = c_strings(std::views::keys(sources()));
  const auto texts = c_strings(std::views::values(sources()));
  const auto flags = c_strings(program.flags);

  void* handle = nullptr;
  int status = call(nvrtc, "nvrtcCreateProgram", &handle, program.source.c_str(), "kernel.cu",
                    static_cast<int>(names.size()), texts.data(), names.data());
  if (status != 0) fail<CompileError>("nvrtcCreateProgram failed with NVRTC error ", status);
  const auto destroy = [&](void* created) { call(nvrtc, "nvrtcDestroyProgram", &created); };
  const std::unique_ptr<void, decltype(destroy)> owner(handle, destroy);

  status = call(nvrtc, "nvrtcCompileProgram", handle, static_cast<int>(flags.size()), flags.data());
  std::string log = fetch(nvrtc, handle, "ProgramLog");
  std::erase(log, '\0');
  if (status != 0) fail<CompileError>("NVRTC error ", status, "\n", log);
  return {fetch(nvrtc, handle, output), log};
}

// nvrtcVersion leaves out the build number, which only the header of generated PTX gives.
std::string ask_version(const SharedLibrary& nvrtc) {
  const std::string ptx = run_nvrtc(nvrtc, {}, "PTX").image;
  constexpr std::string_view kMarker = ", V";
  const std::size_t marker = ptx.find(kMarker);
  if (marker == std::string::npos) fail<Unsupported>(nvrtc.path(), " does not report its version");
  const std::size_t start = marker + kMarker.size();
  return ptx.substr(start, ptx.find_first_not_of("0123456789.", start) - start);
}

}  // namespace

const Compiler& Compiler::get() {
  static const Compiler compiler(find_nvrtc());
  return compiler;
}

void Compiler::set_locator(Locator locate) {
  const std::scoped_lock lock(locator_mutex);
  locator = std::move(locate);
}

Compiler::Compiler(SharedLibrary library) : library_(std::move(library)) {
  // Asking takes a compilation, which a process that finds its kernels cached should not pay for.
  namespace fs = std::filesystem;
  std::error_code unreadable;
  const std::string identity =
      text(fs::canonical(path(), unreadable), " ", fs::file_size(path(), unreadable), " ",
           fs::last_write_time(path(), unreadable).time_since_epoch().count());
  version_ = DiskCache::shared().get_or_make("nvrtc.version", identity,
                                             [&] { return ask_version(library_); });
}

Compiled Compiler::compile(const Program& program) const {
  return run_nvrtc(library_, program, program.ptx ? "PTX" : "CUBIN");
}

std::vector<int> Compiler::architectures() const {
  int count = 0;
  int status = call(library_, "nvrtcGetNumSupportedArchs", &count);
  std::vector<int> known(count);
  if (status == 0) status = call(library_, "nvrtcGetSupportedArchs", known.data());
  if (status != 0) fail<Unsupported>(path(), " does not report its architectures");
  return known;
}

std::string cache_key(const std::string& compiler_version, const Program& program) {
  std::string key =
      text("NVRTC ", compiler_version, "\nsources ", includes_digest(program.source), "\n");
  for (const std::string& flag : program.flags) key += flag + "\n";
  return key + program.source;
}

}  // namespace truetile::runtime
