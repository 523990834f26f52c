#include "runtime/cublas_lt.hpp"

#include <map>
#include <memory>
#include <mutex>

#include "base/text.hpp"
#include "runtime/shared_library.hpp"

namespace truetile::runtime::lt {
namespace {

constexpr SharedLibrary::Names kCublasLtNames = {"libcublasLt.so.13", "libcublasLt.so.12"};
constexpr std::size_t kFirstWithBlockScales = 120800;
constexpr std::size_t kFullAlignment = 256;

using Destroy = Status(Handle);
using SetAttribute = Status(Handle, int, const void*, std::size_t);

// Where a GEMM cannot be served, as opposed to where something has gone wrong.
class Refusal : public Error {
 public:
  using Error::Error;
};

std::optional<SharedLibrary> find_cublas_lt(std::string& why_not) {
  std::string errors;
  if (const auto chosen = environment("TRUETILE_CUBLASLT")) {
    if (*chosen == "off") {
      why_not = "TRUETILE_CUBLASLT is 'off'";
      return {};
    }
    if (auto library = SharedLibrary::open({chosen->c_str()}, errors)) return library;
    fail<Unsupported>("TRUETILE_CUBLASLT is '", *chosen, "', which does not load (", errors,
                      "); the path of libcublasLt.so, or 'off', is accepted");
  }
  // torch has usually loaded one, which then suits the driver.
  if (auto library = SharedLibrary::already_loaded(kCublasLtNames)) return library;
  if (auto library = SharedLibrary::open(kCublasLtNames, errors)) return library;
  why_not = text("cuBLASLt was not found (", errors, ")");
  return {};
}

struct Library {
  std::string why_absent;
  std::string version;

  const char* (*status_name)(Status) = nullptr;
  Status (*create)(Handle*) = nullptr;
  Status (*create_operation)(Handle*, int compute_type, Type scale_type) = nullptr;
  Status (*create_layout)(Handle*, Type, std::uint64_t rows, std::uint64_t columns,
                          std::int64_t column_stride) = nullptr;
  Status (*create_preference)(Handle*) = nullptr;
  Destroy* destroy_operation = nullptr;
  Destroy* destroy_layout = nullptr;
  Destroy* destroy_preference = nullptr;
  SetAttribute* set_operation = nullptr;
  SetAttribute* set_preference = nullptr;
  Status (*choose)(Handle, Handle operation, Handle a, Handle b, Handle c, Handle d,
                   Handle preference, int wanted, Choice*, int* found) = nullptr;
  Status (*multiply)(Handle, Handle operation, const void* alpha, const void* a, Handle,
                     const void* b, Handle, const void* beta, const void* c, Handle, void* d,
                     Handle, const void* algorithm, void* workspace, std::size_t,
                     Handle stream) = nullptr;

  Library() {
    const auto found = find_cublas_lt(why_absent);
    if (!found) return;
    std::size_t (*get_version)() = nullptr;
    found->bind(get_version, "cublasLtGetVersion");
    const std::size_t number = get_version();
    version = text(number / 10000, ".", number / 100 % 100, ".", number % 100);
    if (number < kFirstWithBlockScales) {
      why_absent = text("cuBLASLt is ", version, ", and block scales came with 12.8");
      return;
    }
    found->bind(status_name, "cublasLtGetStatusName");
    found->bind(create, "cublasLtCreate");
    found->bind(create_operation, "cublasLtMatmulDescCreate");
    found->bind(create_layout, "cublasLtMatrixLayoutCreate");
    found->bind(create_preference, "cublasLtMatmulPreferenceCreate");
    found->bind(destroy_operation, "cublasLtMatmulDescDestroy");
    found->bind(destroy_layout, "cublasLtMatrixLayoutDestroy");
    found->bind(destroy_preference, "cublasLtMatmulPreferenceDestroy");
    found->bind(set_operation, "cublasLtMatmulDescSetAttribute");
    found->bind(set_preference, "cublasLtMatmulPreferenceSetAttribute");
    found->bind(choose, "cublasLtMatmulAlgoGetHeuristic");
    found->bind(multiply, "cublasLtMatmul");
  }
};

const Library& library() {
  static const Library loaded;
  return loaded;
}

void check(Status status, const char* task) {
  if (status == kSuccess) return;
  const char* const name = library().status_name(status);
  if (status == kNotSupported || status == kInvalidValue || status == kArchMismatch) {
    fail<Refusal>("cuBLASLt refuses to ", task, ": ", name);
  }
  fail<Error>("cuBLASLt failed to ", task, ": ", name);
}

// Threads can share one, since a call brings its own descriptors and workspace. It is never
// destroyed, which would synchronise the GPU.
Handle handle_of(const Gpu& gpu) {
  static std::mutex mutex;
  static std::map<const Gpu*, Handle> handles;
  const std::scoped_lock lock(mutex);
  Handle& handle = handles[&gpu];
  if (handle == nullptr) {
    const SideStream side;  // the caller may be capturing a graph
    Handle created = nullptr;
    check(library().create(&created), "start");
    handle = created;
  }
  return handle;
}

using Owned = std::unique_ptr<void, Destroy*>;

template <class Create, class... Arguments>
Owned make(Create* create, Destroy* destroy, Arguments... arguments) {
  Handle made = nullptr;
  check(create(&made, arguments...), "make a descriptor");
  return {made, destroy};
}

auto setter(SetAttribute* set, const Owned& descriptor) {
  return [set, &descriptor]<class Value>(Attribute<Value> attribute,
                                         std::type_identity_t<Value> value) {
    check(set(descriptor.get(), attribute.id, static_cast<const void*>(&value), sizeof(Value)),
          "set an attribute");
  };
}

// The library's matrices go by columns, so it sees each of ours transposed, and computes
// out^T = features * tokens^T. Its A is then the features, and the one that it has to transpose,
// which is the only arrangement that every architecture takes.
Owned layout_of(const Matrix& matrix) {
  return make(library().create_layout, library().destroy_layout, matrix.type, matrix.columns,
              matrix.rows, matrix.row_stride);
}

Owned operation_of(const Gemm& gemm) {
  Owned operation =
      make(library().create_operation, library().destroy_operation, kSumInFloat32, kFloat32);
  const auto set = setter(library().set_operation, operation);
  set(kOperationOfA, kTransposed);
  set(kPointerMode, kOnDevice);
  set(kScalingOfA, gemm.scaling);
  set(kScalingOfB, gemm.scaling);
  set(kScalesOfA, gemm.feature_scales);
  set(kScalesOfB, gemm.token_scales);
  if (gemm.bias != nullptr) {
    set(kEpilogue, kAddBias);
    set(kBias, gemm.bias);
    set(kBiasType, gemm.bias_type);
  }
  return operation;
}

std::uint32_t alignment_of(const Matrix& matrix) {
  const std::uintptr_t bits = reinterpret_cast<std::uintptr_t>(matrix.data) | kFullAlignment;
  return bits & -bits;
}

Owned preference_of(const Gemm& gemm) {
  Owned preference = make(library().create_preference, library().destroy_preference);
  const auto set = setter(library().set_preference, preference);
  set(kMostWorkspace, gemm.most_workspace);
  set(kReductions, kSplitsInFloat32);  // the other ways round each part to the type of `out`
  set(kAlignmentOfA, alignment_of(gemm.features));
  set(kAlignmentOfB, alignment_of(gemm.tokens));
  set(kAlignmentOfC, alignment_of(gemm.out));
  set(kAlignmentOfD, alignment_of(gemm.out));
  return preference;
}

}  // namespace

const std::string& why_absent() { return library().why_absent; }

std::string version() { return library().version; }

std::string multiply(const Gemm& gemm, Stream& stream, const std::function<void()>& prepare) {
  if (!why_absent().empty()) return why_absent();
  try {
    Handle handle = handle_of(stream.gpu());
    const Owned operation = operation_of(gemm);
    const Owned a = layout_of(gemm.features);
    const Owned b = layout_of(gemm.tokens);
    const Owned out = layout_of(gemm.out);
    Choice choice = {};
    int found = 0;
    check(library().choose(handle, operation.get(), a.get(), b.get(), out.get(), out.get(),
                           preference_of(gemm).get(), 1, &choice, &found),
          "choose a kernel");
    check(found == 0 ? kNotSupported : choice.status, "choose a kernel");

    const std::size_t bytes = choice.workspace_bytes;
    void* const workspace = bytes > 0 ? aligned_scratch(stream, bytes) : nullptr;
    prepare();
    check(library().multiply(handle, operation.get(), gemm.alpha, gemm.features.data, a.get(),
                             gemm.tokens.data, b.get(), gemm.zero, gemm.out.data, out.get(),
                             gemm.out.data, out.get(), &choice.algorithm, workspace, bytes,
                             stream.handle()),
          "multiply");
  } catch (const Refusal& refusal) {
    return refusal.what();
  }
  return {};
}

void* aligned_scratch(Stream& stream, std::size_t bytes) {
  std::size_t room = bytes + kFullAlignment;
  void* memory = stream.scratch(room);
  return std::align(kFullAlignment, bytes, memory, room);
}

}  // namespace truetile::runtime::lt
