// The kernels of the operations, under the names that `truetile warm --only` takes.
#include "ops/operations.hpp"

namespace truetile::dispatch {
namespace {

using namespace gpu;

struct Listing {
  const char* operation;
  std::array<void (*)(KernelList&), 4> lists;
};

constexpr std::array kListings = {
    Listing{"attention",
            {list_attention_forward, list_attention_backward, list_merge, list_merge_backward}},
    Listing{"attention_forward", {list_attention_forward, list_merge}},
    Listing{"paged_attention", {list_paged_attention}},
    Listing{"kvcache_attention", {list_kvcache_attention}},
    Listing{"append_kv", {list_append_kv}},
    Listing{"mla_decode", {list_mla_decode}},
    Listing{"quantize", {list_quantize}},
    Listing{"scaled_mm", {list_scaled_mm}},
};

}  // namespace

std::vector<std::string> operation_names() {
  std::vector<std::string> names(kListings.size());
  std::ranges::transform(kListings, names.begin(), &Listing::operation);
  return names;
}

std::vector<const Kernel*> kernels_of(const std::vector<std::string>& operations,
                                      const Target& target, const Settings& settings) {
  KernelList list = {target, settings};
  for (const Listing& listing : kListings) {
    if (std::ranges::count(operations, listing.operation) == 0) continue;
    for (const auto add : listing.lists) {
      if (add != nullptr) add(list);
    }
  }
  return std::move(list.kernels);
}

std::vector<const Kernel*> all_kernels(const Target& target, const Settings& settings) {
  return kernels_of(operation_names(), target, settings);
}

}  // namespace truetile::dispatch
