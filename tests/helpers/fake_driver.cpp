// A libcuda.so.1 whose GPU has host memory and runs no kernel. fake_gpu.py builds it, adds the
// functions that need only succeed, and says what the FAKE_ variables mean.
#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <utility>

#include "../../src/runtime/driver.hpp"

namespace {

struct Function {
  std::string name;
  std::string code;
};

int setting(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? static_cast<int>(std::strtol(value, nullptr, 10)) : otherwise;
}

int status_for(const std::string& kernel, const char* variable) {
  const char* faulty = std::getenv("FAKE_FAULTY");
  return faulty != nullptr && kernel.ends_with(faulty) ? setting(variable, 0) : 0;
}

template <class T>
int give(T* result, T value) {
  *result = value;
  return 0;
}

thread_local std::string last_kernel;

int copy(void* to, const void* from, std::size_t bytes) {
  std::memcpy(to, from, bytes);
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int cuDriverGetVersion(int* version) { return give(version, setting("FAKE_CUDA", 99000)); }
int cuDeviceGetCount(int* count) { return give(count, 1); }
int cuDeviceGetName(char* name) { return copy(name, "Fake GPU", sizeof("Fake GPU")); }
int cuGetErrorString(int /*status*/, const char** words) { return give(words, "a fake error"); }

// NVRTC asks any driver that it finds for its private compilation cache.
int cuGetExportTable() { return 801; }

int cuDeviceGetAttribute(int* value, int id) {
  const int arch = setting("FAKE_ARCH", 90);
  if (id == 75 || id == 76) return give(value, id == 75 ? arch / 10 : arch % 10);
  return give(value, id == 16 ? setting("FAKE_MULTIPROCESSORS", 132) : 50 << 20);
}

int cuMemAlloc_v2(void** memory, std::size_t bytes) {
  return give(memory, std::calloc(bytes + 1, 1));
}
int cuMemAllocAsync() { return 801; }  // as on a GPU without memory pools
int cuStreamDestroy_v2() {
  last_kernel.clear();
  return 0;
}
int cuStreamQuery() { return status_for(last_kernel, "FAKE_RUN_STATUS"); }
int cuStreamSynchronize() { return status_for(std::exchange(last_kernel, ""), "FAKE_RUN_STATUS"); }
int cuMemcpyHtoDAsync_v2(void* to, const void* from, std::size_t bytes) {
  return copy(to, from, bytes);
}
int cuMemcpyDtoHAsync_v2(void* to, const void* from, std::size_t bytes) {
  return copy(to, from, bytes);
}

int cuModuleLoadData(const char** module, const char* image) { return give(module, image); }

int cuModuleGetFunction(Function** function, const char* image, const char* name) {
  const char* target = std::strstr(image, ".target ");  // a cubin has a zero byte before any text
  const std::string code = target != nullptr
                               ? std::string(target + 8, std::strcspn(target + 8, "\n")) + ".ptx"
                               : "cubin";
  *function = new Function{name, code};
  return status_for(name, "FAKE_LOAD_STATUS");
}

int cuTensorMapEncodeTiled(void* map) {
  std::memset(map, 0xff, 128);
  return 0;
}

int cuLaunchKernelEx(const truetile::runtime::LaunchConfig* config, const Function* function,
                     const unsigned long long** params) {
  if (setting("FAKE_SHOWS_MAP", 0) != 0) std::printf("map %llx\n", params[0][1]);
  const bool early = std::any_of(
      config->attributes, config->attributes + config->attribute_count,
      [](const auto& each) { return each.id == each.kProgrammaticStreamSerialization; });
  std::printf("%u %s %s %s\n", config->grid[0], function->name.c_str(), function->code.c_str(),
              early ? "early" : "late");
  std::fflush(stdout);
  last_kernel = function->name;
  if (const int signal = status_for(last_kernel, "FAKE_SIGNAL")) std::raise(signal);
  return status_for(function->name, "FAKE_LAUNCH_STATUS");
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
