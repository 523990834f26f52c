#include "runtime/gpu.hpp"

#include <array>
#include <deque>

#include "base/text.hpp"

namespace truetile::runtime {
namespace {

constexpr int kMultiprocessorCount = 16;
constexpr int kL2CacheSize = 38;
constexpr int kComputeCapabilityMajor = 75;
constexpr int kComputeCapabilityMinor = 76;

const std::deque<Gpu>& all_gpus() {
  static const std::deque<Gpu> gpus = [] {
    int count = 0;
    driver().device_count(&count);
    std::deque<Gpu> found;
    for (int index = 0; index < count; ++index) found.emplace_back(index);
    return found;
  }();
  return gpus;
}

}  // namespace

int Gpu::count() { return static_cast<int>(all_gpus().size()); }

const Gpu& Gpu::at(int index) {
  if (index < 0 || index >= count()) {
    fail("the tensors are on cuda:", index, "; this machine has ", count(), " GPUs");
  }
  return all_gpus()[index];
}

Gpu::Gpu(int index) : index_(index) {
  driver().device(&device_, index);
  const auto attribute = [this](int id) {
    int value = 0;
    driver().device_attribute(&value, id, device_);
    return value;
  };
  std::array<char, 256> name{};
  driver().device_name(name.data(), name.size() - 1, device_);
  name_ = name.data();
  arch_ = 10 * attribute(kComputeCapabilityMajor) + attribute(kComputeCapabilityMinor);
  multiprocessors_ = attribute(kMultiprocessorCount);
  l2_bytes_ = attribute(kL2CacheSize);
  std::size_t memory = 0;
  driver().device_memory(&memory, device_);
  memory_bytes_ = static_cast<std::int64_t>(memory);
}

Handle Gpu::context() const {
  const std::scoped_lock lock(context_mutex_);
  if (context_ == nullptr) driver().retain_primary_context(&context_, device_);
  return context_;
}

CurrentGpu::CurrentGpu(const Gpu& gpu) {
  Handle current = nullptr;
  driver().current_context(&current);
  if (Handle wanted = gpu.context(); current != wanted) {
    driver().push_context(wanted);
    pushed_ = true;
  }
}

CurrentGpu::~CurrentGpu() {
  Handle popped = nullptr;
  if (pushed_) driver().pop_context.quietly(&popped);
}

}  // namespace truetile::runtime
