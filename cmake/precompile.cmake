# Parsing the standard headers is half the work of compiling a typical file. Sources still include
# what they use: `make lint` parses each of them with no precompiled header.
function(truetile_precompile_headers target)
  target_precompile_headers(
    ${target} PRIVATE
    <algorithm> <array> <atomic> <bit> <cmath> <cstdint> <functional> <limits> <memory> <mutex>
    <numeric> <optional> <random> <span> <sstream> <stdexcept> <string> <string_view>
    <unordered_map> <utility> <variant> <vector> ${ARGN})
endfunction()
