// The kernels of the operations, under the names that `truetile warm --only` takes.
#include "ops/operations.hpp"

namespace truetile::dispatch {
namespace {

using Listings = std::vector<std::pair<std::string, void (*)(KernelList&)>>;

template <class Op>
void add_listing(Listings& found) {
  if constexpr (requires { Op::kList; }) found.emplace_back(Op::kName, Op::kList);
}

template <class... Ops>
Listings listings_of(ops::List<Ops...> /*operations*/) {
  Listings found;
  (add_listing<Ops>(found), ...);
  found.emplace_back("attention_forward", gpu::list_attention_forward);
  return found;
}

}  // namespace

std::vector<std::string> operation_names() {
  std::vector<std::string> names;
  for (const auto& [name, add] : listings_of(ops::Operations{})) names.push_back(name);
  return names;
}

std::vector<const Kernel*> kernels_of(const std::vector<std::string>& operations,
                                      const Target& target, const Settings& settings) {
  KernelList list = {target, settings};
  for (const auto& [name, add] : listings_of(ops::Operations{})) {
    if (std::ranges::count(operations, name) > 0) add(list);
  }
  return std::move(list.kernels);
}

std::vector<const Kernel*> all_kernels(const Target& target, const Settings& settings) {
  return kernels_of(operation_names(), target, settings);
}

}  // namespace truetile::dispatch
