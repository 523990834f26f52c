// What the warp-specialised kernels and their launchers all agree on.
#pragma once

#include "common/schedule.hpp"

namespace truetile::kernels::sm90 {

inline constexpr int kMaxSharedBytes = 227 * 1024;
inline constexpr int kControlBytes = 1024;  // barriers and work descriptions

// What each consumer thread can have of the register file, beside producer warpgroups that have
// `producer_registers` a thread.
constexpr int consumer_registers(int consumers, int producer_registers, int producers = 1) {
  const int at_launch = 512 / (producers + consumers) / 8 * 8;
  return (at_launch * (producers + consumers) - producers * producer_registers) / consumers / 8 * 8;
}

// The width of a TMA store, for rows that pass through `staging_columns` of shared memory.
constexpr int store_columns(int columns, int staging_columns) {
  return smaller(panel_columns(columns), panel_columns(staging_columns));
}

struct Output {
  TensorMap map;     // where the kernel stages it
  StridedRows rows;  // where it does not
};

}  // namespace truetile::kernels::sm90
