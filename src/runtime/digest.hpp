#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace truetile::runtime {

// 64-bit FNV-1a in hexadecimal. It detects accidents, not attacks.
inline std::string digest(std::string_view bytes) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  std::string hex(16, '0');
  for (auto digit = hex.rbegin(); digit != hex.rend(); ++digit, hash >>= 4) {
    *digit = "0123456789abcdef"[hash & 15];
  }
  return hex;
}

}  // namespace truetile::runtime
