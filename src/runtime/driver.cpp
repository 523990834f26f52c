#include "runtime/driver.hpp"

#include <algorithm>
#include <filesystem>

#include "base/text.hpp"
#include "runtime/shared_library.hpp"

namespace truetile::runtime {
namespace {

const SharedLibrary& driver_library() {
  static const SharedLibrary loaded = [] {
    std::string errors;
    if (const auto chosen = environment("TRUETILE_DRIVER")) {
      if (auto found = SharedLibrary::open({chosen->c_str()}, errors)) return *found;
      fail<Unsupported>("TRUETILE_DRIVER is '", *chosen, "', which does not load (", errors,
                        "); the path of libcuda.so is accepted");
    }
    if (auto found = SharedLibrary::open({"libcuda.so.1"}, errors)) return *found;
    fail<Unsupported>("no NVIDIA driver was found (", errors,
                      "); install one for CUDA 12 or newer, or keep tensors on the CPU");
  }();
  return loaded;
}

}  // namespace

bool DriverError::refuses_kernel() const {
  // Invalid value, invalid image, no binary for the GPU, invalid PTX, invalid source, symbol not
  // found, initialisation failed, not found, out of resources, and invalid cluster size.
  constexpr std::array kRefusals = {1, 200, 209, 218, 300, 302, 303, 500, 701, 912};
  return std::ranges::find(kRefusals, status_) != kRefusals.end();
}

bool DriverError::is_fault() const {
  // Illegal address, timeout, stack error, illegal instruction, misaligned address, invalid address
  // space, invalid program counter, and launch failure. No kernel of ours asserts.
  constexpr std::array kFaults = {700, 702, 714, 715, 716, 717, 718, 719};
  return std::ranges::find(kFaults, status_) != kFaults.end();
}

void* Driver::find(const char* symbol) { return driver_library().address_of(symbol); }

void Driver::raise(Status status, const char* symbol) {
  Status (*describe)(Status, const char**) = nullptr;
  driver_library().bind(describe, "cuGetErrorString");
  const char* description = nullptr;
  describe(status, &description);
  throw DriverError(status, text(symbol, " failed with CUDA error ", status, ": ",
                                 description != nullptr ? description : "unknown error"));
}

const Driver& driver() {
  static const Driver api = [] {
    const Driver bound;
    try {
      bound.init(0);
    } catch (const DriverError& error) {
      fail<Unsupported>("the NVIDIA driver offers no GPU (", error.what(),
                        "); check nvidia-smi and CUDA_VISIBLE_DEVICES, or keep tensors on the CPU");
    }
    return bound;
  }();
  return api;
}

int context_sms(Handle context) {
  constexpr int kSmResource = 1;
  struct Resource {
    std::array<char, 96> header;
    unsigned count;
    std::array<char, 156> rest;
  } resource = {};
  if (!driver_library().has("cuCtxGetDevResource")) return 0;
  const Driver::Function<Handle, Resource*, int> resource_of("cuCtxGetDevResource");
  return resource_of.quietly(context, &resource, kSmResource) == 0
             ? static_cast<int>(resource.count)
             : 0;
}

int driver_cuda_version() {
  static const int version = [] {
    int cuda = 0;
    driver().version(&cuda);
    return cuda;
  }();
  return version;
}

const std::string& driver_version() {
  static const std::string version = [] {
    const int cuda = driver_cuda_version();
    // The release is in no API but the library's real name: libcuda.so.<release>.
    std::error_code unreadable;
    const std::string file =
        std::filesystem::canonical(driver_library().path(), unreadable).filename();
    constexpr std::string_view kPrefix = "libcuda.so.";
    return text(file.starts_with(kPrefix) ? file.substr(kPrefix.size()) : "unknown release",
                " (CUDA ", cuda / 1000, ".", cuda % 1000 / 10, ")");
  }();
  return version;
}

}  // namespace truetile::runtime
