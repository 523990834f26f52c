#include "runtime/kernel.hpp"

namespace truetile::runtime {

Kernel::Kernel(const std::string& image, int arch, const std::string& name, int threads,
               int shared_bytes)
    : name_(name), threads_(threads), shared_bytes_(shared_bytes), can_wait_(arch >= 90) {
  constexpr int kMaxDynamicSharedBytes = 8;
  Handle module = nullptr;
  driver().load_module(&module, image.c_str());
  driver().module_function(&function_, module, name.c_str());
  driver().set_function_attribute(function_, kMaxDynamicSharedBytes, shared_bytes);
}

void Kernel::launch(const Stream& stream, unsigned ctas, void* params, Start start,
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

}  // namespace truetile::runtime
