// Generates cases from seeds. A seed gives the same case with every compiler.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "fuzz/case/case.h"
#include "fuzz/generate/features.h"

namespace temper::fuzz {

// The distribution of generated cases. Each probability applies per case or per graph.
struct Profile {
  std::string_view name;
  double gpu_probability = 0.5;
  double huge_graph_probability = 0;
  double malformed_probability = 0;
  double fault_probability = 0;
  double sequence_probability = 0.05;
  double fusion_probability = 0;  // Of a shallow chain of fusable ops.
  double model_probability = 0;
  double request_probability = 0;
  // Of a case that tests the sampler, a tokenizer or the settings in a model's files.
  double component_probability = 0;
  // Of one op with a few tiles, on a GPU that gives it the kernel of a production size.
  double tile_probability = 0;
  // Of a case at production sizes, and the range of its estimated cost in seconds.
  double production_probability = 0;
  double min_production_seconds = 0.004;
  double max_production_seconds = 0.5;
  std::span<const Op> focus_ops;         // Every graph has nodes of these ops, and few others.
  int64_t max_huge_node_count = 20'000;  // Counted after `repeat` is expanded.
};

// Returns all profiles. The first is the default.
std::span<const Profile> get_profiles();
std::string format_profile_names();
// Returns the profile called `name`. Throws `invalid_argument`, listing the valid names.
const Profile& find_profile(std::string_view name);

struct GeneratorOptions {
  Profile profile = get_profiles().front();
  Features supported;
  // Except in huge graphs, no op is added once a graph has this many nodes.
  size_t node_count_limit = SIZE_MAX;
  // If unset, each case draws the CPU or simulated GPUs.
  std::optional<RigSpec> rig;
};

// Returns why `options.profile` has nothing to test within `options.supported`, or nullopt if it
// has.
std::optional<std::string> explain_unsupported_profile(const GeneratorOptions& options);

Case generate_case(uint64_t seed, const GeneratorOptions& options = {});

// Adds to `graph.expect` the errors that the limits and the GPU memory of `test_case` may
// legitimately cause.
void permit_resource_errors(const Case& test_case, CaseGraph& graph);

}  // namespace temper::fuzz
