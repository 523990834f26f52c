#include "runtime/gpu.hpp"

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <mutex>

#include "base/text.hpp"

namespace truetile::runtime {
namespace {

constexpr int kSmCount = 16;
constexpr int kL2CacheSize = 38;
constexpr int kComputeCapabilityMajor = 75;
constexpr int kComputeCapabilityMinor = 76;

Gpu read_gpu(int index) {
  int device = 0;
  driver().device(&device, index);
  const auto attribute = [device](int id) {
    int value = 0;
    driver().device_attribute(&value, id, device);
    return value;
  };
  std::array<char, 256> name{};
  driver().device_name(name.data(), name.size() - 1, device);
  std::size_t memory = 0;
  driver().device_memory(&memory, device);
  return {.index = index,
          .device = device,
          .name = name.data(),
          .arch = 10 * attribute(kComputeCapabilityMajor) + attribute(kComputeCapabilityMinor),
          .sms = attribute(kSmCount),
          .l2_bytes = attribute(kL2CacheSize),
          .memory_bytes = static_cast<std::int64_t>(memory)};
}

const std::deque<Gpu>& all_gpus() {
  static const std::deque<Gpu> gpus = [] {
    int count = 0;
    driver().device_count(&count);
    std::deque<Gpu> found;
    for (int index = 0; index < count; ++index) found.push_back(read_gpu(index));
    return found;
  }();
  return gpus;
}

// Of the current context. A handle may come back for a new context, but not with the same id.
const Gpu& gpu_of(Handle context) {
  static std::mutex mutex;
  static std::map<std::pair<Handle, std::uint64_t>, Gpu> known;
  std::uint64_t id = 0;
  driver().context_id(context, &id);
  const std::scoped_lock lock(mutex);
  if (const auto found = known.find({context, id}); found != known.end()) return found->second;
  int device = 0;
  driver().context_device(&device);
  Gpu gpu = *std::ranges::find(all_gpus(), device, &Gpu::device);
  if (const int count = context_sms(context); count > 0) gpu.sms = count;
  return known.emplace(std::pair(context, id), std::move(gpu)).first->second;
}

}  // namespace

int Gpu::count() { return static_cast<int>(all_gpus().size()); }

const Gpu& Gpu::at(int index) {
  if (index < 0 || index >= count()) {
    fail("the tensors are on cuda:", index, "; this machine has ", count(), " GPUs");
  }
  return all_gpus()[index];
}

CurrentGpu::CurrentGpu(int index, Handle stream) {
  constexpr std::uintptr_t kLastDefaultStream = 2;  // null, the legacy one and the thread's own
  const Gpu& whole = Gpu::at(index);
  Handle current = nullptr;
  driver().current_context(&current);
  Handle wanted = current;
  if (reinterpret_cast<std::uintptr_t>(stream) > kLastDefaultStream) {
    driver().stream_context(stream, &wanted);
    gpu_ = wanted == current ? &gpu_of(current) : &enter(wanted);
    if (gpu_->index != index)
      fail("stream is on cuda:", gpu_->index, "; one on the tensors' cuda:", index, " is accepted");
    return;
  }
  if (current != nullptr) gpu_ = &gpu_of(current);
  if (gpu_ != nullptr && gpu_->index == index) return;
  // It is never released, so that our kernels stay loaded.
  driver().retain_primary_context(&wanted, whole.device);
  gpu_ = &enter(wanted);
}

CurrentGpu::Pushed::~Pushed() {
  Handle popped = nullptr;
  if (any) driver().pop_context.quietly(&popped);
}

const Gpu& CurrentGpu::enter(Handle context) {
  driver().push_context(context);
  pushed_.any = true;
  return gpu_of(context);
}

}  // namespace truetile::runtime
