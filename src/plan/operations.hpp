// Which kernels an operation may launch.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace truetile::plan {

std::vector<std::string> operation_names();

// Whether it is one of the operation's main kernels, among which the planner chooses.
bool serves(std::string_view kernel, std::string_view operation);

// Whether it is a small kernel that the operation may need, whichever main kernel is chosen.
bool helps(std::string_view kernel, std::string_view operation);

}  // namespace truetile::plan
