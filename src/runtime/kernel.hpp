#pragma once

#include <cstdint>
#include <string>

#include "runtime/stream.hpp"

namespace truetile::runtime {

// A kernel on the current GPU. It is never unloaded, since a graph may refer to it.
class Kernel {
 public:
  enum class Start : std::uint8_t {
    after_previous,
    early,  // the kernel itself waits for its predecessor, after setting up
  };

  // `image` is a cubin or PTX, compiled for `arch`.
  Kernel(const std::string& image, int arch, const std::string& name, int threads, int shared_bytes)
      : name_(name), threads_(threads), shared_bytes_(shared_bytes), can_wait_(arch >= 90) {
    constexpr int kMaxDynamicSharedBytes = 8;
    Handle module = nullptr;
    driver().load_module(&module, image.c_str());
    driver().module_function(&function_, module, name.c_str());
    driver().set_function_attribute(function_, kMaxDynamicSharedBytes, shared_bytes);
  }

  const std::string& name() const { return name_; }

  // `params` is the kernel's only argument. `cluster_size` is for kernels that are compiled
  // without a cluster size.
  void launch(const Stream& stream, unsigned ctas, void* params, Start start,
              int cluster_size) const {
    std::array<LaunchAttribute, 2> attributes = {};
    unsigned count = 0;
    if (start == Start::early && can_wait_) {
      attributes[count++] = {LaunchAttribute::kProgrammaticStreamSerialization, {1}};
    }
    if (cluster_size > 1) {
      attributes[count++] = {LaunchAttribute::kClusterDimension, {cluster_size, 1, 1}};
    }
    const LaunchConfig config = {.grid = {ctas, 1, 1},
                                 .block = {threads_, 1, 1},
                                 .shared_bytes = shared_bytes_,
                                 .stream = stream.handle(),
                                 .attributes = attributes.data(),
                                 .attribute_count = count};
    driver().launch(&config, function_, &params, nullptr);
  }

 private:
  std::string name_;
  Handle function_ = nullptr;
  unsigned threads_;
  unsigned shared_bytes_;
  bool can_wait_;  // code before sm_90 cannot wait for its predecessor, so it never starts early
};

}  // namespace truetile::runtime
