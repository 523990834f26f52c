#include "runtime/toolchain.hpp"

#include "base/text.hpp"
#include "runtime/disk_cache.hpp"
#include "runtime/sources.hpp"
#include "runtime/warm_folder.hpp"

namespace truetile::runtime {
namespace {

bool is_installed(const std::string& version) {
  try {
    return Compiler::get().version() == version;
  } catch (const Unsupported&) {
    return false;
  }
}

}  // namespace

std::string image_label(const std::string& name, const Program& program) {
  return name + (program.ptx ? ".ptx" : ".cubin");
}

std::string failure_label(const std::string& name) { return name + ".failure"; }

const Toolchain& Toolchain::get() {
  static const Toolchain toolchain;
  return toolchain;
}

Toolchain::Toolchain() {
  const auto folder = environment("TRUETILE_WARM_DIR");
  if (!folder) {
    const Compiler& nvrtc = Compiler::get();
    version_ = nvrtc.version();
    architectures_ = nvrtc.architectures();
    path_ = nvrtc.path();
    return;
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
  version_ = manifest->compiler;
  architectures_ = manifest->architectures;
  path_ = std::filesystem::absolute(*folder).string();
  warmed_ = true;
}

std::optional<std::string> Toolchain::image_of(const std::string& name,
                                               const Program& program) const {
  const std::string label = image_label(name, program);
  const std::string key = cache_key(version_, program);
  if (warmed_) {
    const DiskCache folder(path_);
    if (auto image = folder.load(label, key)) return image;
    if (const auto log = folder.load(failure_label(name), key)) throw CompileError(*log);
    // Rules and reports name one compiler, so no other may fill the gap.
    if (!is_installed(version_)) return std::nullopt;
  }
  return DiskCache::shared().get_or_make(label, key,
                                         [&] { return Compiler::get().compile(program).image; });
}

}  // namespace truetile::runtime
