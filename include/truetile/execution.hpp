#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>

namespace truetile {

enum class TwoCta : std::uint8_t { automatic, on, off };

/// `blackwell` is `automatic`, but lets the sm100 family serve before `truetile verify` approves
/// it.
enum class Kernels : std::uint8_t { automatic, portable, blackwell };

/// Overrides of the planner's choices.
struct Settings {
  TwoCta two_cta = TwoCta::automatic;
  Kernels kernels = Kernels::automatic;
  bool check_indices = false;    ///< wait for the GPU, to refuse bad offsets instead of writing NaN
  int sm_margin = 0;             ///< SMs to leave to other kernels, such as those of a collective
  bool batch_invariant = false;  ///< attention gives a sequence the same bits in any batch

  /// From TRUETILE_2CTA, FA_DISABLE_2CTA, TRUETILE_KERNELS, TRUETILE_CHECK_INDICES and
  /// TRUETILE_BATCH_INVARIANT, which are read once.
  static Settings from_environment();
};

/// Parse "auto", "on" or "off", and "auto", "portable" or "blackwell". `name` is what an error
/// calls the value.
TwoCta parse_two_cta(std::string_view value, std::string_view name);
Kernels parse_kernels(std::string_view value, std::string_view name);

/// Returns device memory, aligned to 16 bytes, that the call may use in stream order. The caller
/// may free it, in stream order, as soon as the call returns.
using ScratchAllocator = std::function<void*(std::size_t bytes)>;

/// Where and how an operation runs. The CPU back end needs none of it.
struct Execution {
  void* stream = nullptr;         ///< a cudaStream_t of the tensors' device
  ScratchAllocator scratch = {};  ///< CUDA's stream-ordered allocator if empty
  Settings settings = Settings::from_environment();
};

}  // namespace truetile
