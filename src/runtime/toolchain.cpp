#include "runtime/toolchain.hpp"

#include "base/text.hpp"
#include "runtime/disk_cache.hpp"
#include "runtime/sources.hpp"

namespace truetile::runtime {
namespace {

constexpr const char* kManifestLabel = "warm.manifest";
constexpr const char* kManifestKey = "warm folder 1";

bool is_installed(const std::string& version) {
  try {
    return Compiler::get().version() == version;
  } catch (const Unsupported&) {
    return false;
  }
}

Toolchain find_toolchain() {
  const auto folder = environment("TRUETILE_WARM_DIR");
  if (!folder) {
    const Compiler& nvrtc = Compiler::get();
    return {nvrtc.version(), nvrtc.architectures(), nvrtc.path()};
  }
  const auto manifest = WarmManifest::read(*folder);
  if (!manifest) {
    fail<Unsupported>("TRUETILE_WARM_DIR is '", *folder,
                      "'; a readable folder made by `truetile warm --output` is accepted");
  }
  if (manifest->sources != sources_digest()) {
    fail<Unsupported>("TRUETILE_WARM_DIR is '", *folder, "', which was warmed from kernel sources ",
                      manifest->sources, ", and this build has ", sources_digest(),
                      "; make a new folder with this build's `truetile warm --output`");
  }
  return {manifest->compiler, manifest->architectures, std::filesystem::absolute(*folder).string(),
          true};
}

}  // namespace

std::optional<WarmManifest> WarmManifest::read(const std::filesystem::path& folder) {
  std::istringstream words(DiskCache(folder).load(kManifestLabel, kManifestKey).value_or(""));
  WarmManifest manifest;
  if (!(words >> manifest.compiler >> manifest.sources)) return std::nullopt;
  for (int arch = 0; words >> arch;) manifest.architectures.push_back(arch);
  return manifest;
}

void WarmManifest::claim(const std::filesystem::path& folder) const {
  if (const auto found = read(folder)) {
    if (found->compiler == compiler && found->sources == sources) return;
    fail("folder is ", folder, ", which holds kernels from NVRTC ", found->compiler,
         " and sources ", found->sources, ", not NVRTC ", compiler, " and sources ", sources,
         "; a new folder is accepted, or this one after `truetile cache --clear --folder ",
         shell_quoted(folder.string()), "`");
  }
  std::string words = text(compiler, " ", sources);
  for (const int arch : architectures) words += text(" ", arch);
  DiskCache(folder).store_or_throw(kManifestLabel, kManifestKey, words);
}

std::string image_label(const std::string& name, const Program& program) {
  return name + (program.ptx ? ".ptx" : ".cubin");
}

std::string failure_label(const std::string& name) { return name + ".failure"; }

const Toolchain& Toolchain::get() {
  static const Toolchain toolchain = find_toolchain();
  return toolchain;
}

std::optional<std::string> Toolchain::image_of(const std::string& name,
                                               const Program& program) const {
  const std::string label = image_label(name, program);
  const std::string key = cache_key(version, program);
  if (warmed) {
    const DiskCache folder(path);
    if (auto image = folder.load(label, key)) return image;
    if (const auto log = folder.load(failure_label(name), key)) throw CompileError(*log);
    // Rules and reports name one compiler, so no other may fill the gap.
    if (!is_installed(version)) return std::nullopt;
  }
  return DiskCache::shared().get_or_make(label, key,
                                         [&] { return Compiler::get().compile(program).image; });
}

}  // namespace truetile::runtime
