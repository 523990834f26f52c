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
  virtual ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  const Gpu& gpu() const { return gpu_; }
  Handle handle() const { return handle_; }
  bool has_allocator() const { return allocator_ != nullptr && *allocator_; }
  bool capturing() const;
  virtual bool is_self_check() const { return false; }

  virtual void* scratch(std::size_t bytes);
  virtual void wait();

  // Words that all calls on the stream share, which saves each an allocation and a memset. Another
  // thread's kernels may come between any two of a call's. So a kernel may touch them only after
  // it has waited for the one before, finds them zero then, and must itself leave them zero.
  static constexpr std::size_t kCounters = 2;
  std::uint32_t* counters();

  template <class T>
  T* upload(const std::vector<T>& values) {
    void* const copy = scratch(values.size() * sizeof(T));
    driver().upload_async(copy, values.data(), values.size() * sizeof(T), handle_);
    return static_cast<T*>(copy);
  }

  template <class T>
  void download(const void* source, std::vector<T>& values) {
    wait();  // the copy would, but without a bound
    driver().download_async(values.data(), source, values.size() * sizeof(T), handle_);
    wait();
  }

 private:
  const Gpu& gpu_;
  Handle handle_;
  const ScratchAllocator* allocator_;
  std::vector<void*> owned_;
  std::uint32_t* counters_ = nullptr;
};

// For set-up and self-checks. It neither waits for the caller's work nor joins a graph capture, and
// while it lives this thread may make the calls that a capture would forbid.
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

// A self-check's kernel faulted, or did not end in time.
class LostGpu : public Error {
 public:
  using Error::Error;
};

// The stream of a self-check. It leaves nothing behind, and gives up waiting for a kernel that
// hangs. Its memory comes from the caller's allocator, which may be holding all that is free.
class CheckStream final : public Stream {
 public:
  CheckStream(const SideStream& side, Stream& caller);
  ~CheckStream() override;

  bool is_self_check() const override { return true; }
  void* scratch(std::size_t bytes) override;
  void wait() override;

 private:
  Stream* lender_ = nullptr;
  std::vector<void*> allocated_;
  bool hung_ = false;
};

}  // namespace truetile::runtime
