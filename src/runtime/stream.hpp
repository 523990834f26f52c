// Streams, and the memory that work on them needs. The stream's GPU must be current.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/gpu.hpp"
#include "truetile/execution.hpp"

namespace truetile::runtime {

// The stream of one call, with scratch memory that lasts until the call's work is done.
class Stream {
 public:
  Stream(const Gpu& gpu, Handle handle, const ScratchAllocator* allocator = nullptr)
      : gpu_(gpu), handle_(handle), allocator_(allocator) {}
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  const Gpu& gpu() const { return gpu_; }
  Handle handle() const { return handle_; }

  void* scratch(std::size_t bytes);

  // kCounters words that are zero when the call starts and that nothing else uses meanwhile.
  // Kernels must leave them zero.
  static constexpr std::size_t kCounters = 2;
  std::uint32_t* counters();

  template <class T>
  T* upload(const std::vector<T>& values) {
    void* const copy = scratch(values.size() * sizeof(T));
    driver().upload_async(copy, values.data(), values.size() * sizeof(T), handle_);
    return static_cast<T*>(copy);
  }

  // Waits for the stream.
  template <class T>
  void download(const void* source, std::vector<T>& values) {
    driver().download_async(values.data(), source, values.size() * sizeof(T), handle_);
    driver().synchronize_stream(handle_);
  }

 private:
  const Gpu& gpu_;
  Handle handle_;
  const ScratchAllocator* allocator_;
  std::vector<void*> owned_;
  std::uint32_t* counters_ = nullptr;
};

// A stream for one-off set-up. It neither waits for the caller's work nor joins a graph capture,
// and while it lives this thread may make the calls that a capture would forbid.
class SideStream {
 public:
  SideStream();
  ~SideStream();
  SideStream(const SideStream&) = delete;
  SideStream& operator=(const SideStream&) = delete;

  Handle handle() const { return handle_; }

 private:
  int capture_mode_;
  Handle handle_ = nullptr;
};

}  // namespace truetile::runtime
