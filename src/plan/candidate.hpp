#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace truetile::plan {

template <class Config>
struct Candidate {
  Config config;
  std::string_view reason;     // for its place in the ranking
  std::string_view objection;  // if not empty, it must not be used
};

// Best first. The first candidate that has no objection and proves itself serves the call.
template <class Config>
using Ranking = std::vector<Candidate<Config>>;

// What it takes to compile and launch one kernel.
struct KernelSpec {
  std::string name;
  std::string header;  // under kernels/
  std::string type;    // a struct there with a static run(params)
  std::string params;
  int threads = 0;
  int shared_bytes = 0;
  int cluster_size = 1;
};

}  // namespace truetile::plan
