#include "fuzz/generate/support.h"

#include <fmt/format.h>

#include <algorithm>

namespace temper::fuzz {
namespace {

struct Requirements {
  Op op;
  Op leaf;           // The kind of leaf that an operand must be.
  ElementType type;  // A type that an operand or the result must have.
  size_t min_rank;
};

using enum ElementType;

// Other ops require nothing.
constexpr Requirements kRequirements[] = {
    {Op::less, Op::input, boolean, 0},    {Op::where, Op::input, boolean, 0},
    {Op::top_k, Op::input, i32, 1},       {Op::take_along_axis, Op::input, i32, 1},
    {Op::rope, Op::input, f32, 3},        {Op::gather, Op::input, i32, 2},
    {Op::linear, Op::weights, f32, 2},    {Op::indexed_linear, Op::weights, i32, 3},
    {Op::cache_write, Op::state, i32, 4}, {Op::attention, Op::input, i32, 4},
};

// Returns what `op` requires that `features` does not enable.
std::vector<std::string> list_missing_requirements(const Features& features, Op op) {
  const auto* const required = std::ranges::find(kRequirements, op, &Requirements::op);
  std::vector<std::string> missing;
  if (required == std::end(kRequirements)) return missing;
  if (!features.has(required->leaf)) {
    missing.push_back(fmt::format("the op '{}'", get_name(required->leaf)));
  }
  if (!features.has(required->type)) {
    missing.push_back(fmt::format("the type '{}'", get_name(required->type)));
  }
  if (features.max_rank < required->min_rank) {
    missing.push_back(fmt::format("a max_rank of {}", required->min_rank));
  }
  return missing;
}

}  // namespace

bool can_generate(const Features& features, Op op) {
  return features.has(op) && list_missing_requirements(features, op).empty();
}

std::vector<Op> list_computing_ops(const Features& features) {
  std::vector<Op> ops = features.list_ops();
  std::erase_if(ops, [&](Op op) {
    return get_definition(op).kind == OpKind::leaf || !can_generate(features, op);
  });
  return ops;
}

bool can_generate_any_op(const Features& features) { return !list_computing_ops(features).empty(); }

void check_ops_can_be_generated(const Features& features, std::string_view target_name) {
  std::vector<std::string> reasons;
  for (const Op op : features.list_ops()) {
    const std::vector<std::string> missing = list_missing_requirements(features, op);
    if (missing.empty()) continue;
    reasons.push_back(fmt::format("'{}' requires {}", get_name(op), fmt::join(missing, " and ")));
  }
  if (!reasons.empty()) {
    fail(ErrorCode::unsupported,
         "target '{}' declares ops that cannot be generated: {}. Add what is required to its "
         "description, or remove the op",
         target_name, fmt::join(reasons, "; "));
  }
  if (!can_generate_any_op(features)) {
    fail(ErrorCode::unsupported, "target '{}' declares only leaves, so no value can be checked",
         target_name);
  }
}

std::optional<std::string> explain_unsupported_profile(const GeneratorOptions& options) {
  const Profile& profile = options.profile;
  const Features& features = options.supported;
  const struct {
    double probability;
    Feature feature;
    std::string_view description;
  } purposes[] = {
      {profile.model_probability + profile.request_probability, Feature::models, "model cases"},
      {profile.component_probability, Feature::models, "samplers, tokenizers and model files"},
      {profile.fault_probability, Feature::faults, "injected faults"},
      {profile.malformed_probability, Feature::malformed_graphs, "malformed graphs"},
      {profile.huge_graph_probability, Feature::huge_graphs, "huge graphs"},
      {profile.sequence_probability, Feature::sequences, "graph sequences"},
      {profile.fusion_probability, Feature::fusion_patterns, "graphs of several nodes"},
      {profile.gpu_probability, Feature::gpus, "GPUs"},
      {profile.tile_probability, Feature::gpu_thresholds, "Temper's own GPU kernels"},
  };
  const auto explain = [&](std::string_view requirement) {
    return fmt::format("the target cannot run the profile '{}', which requires {}", profile.name,
                       requirement);
  };
  for (const auto& [probability, feature, description] : purposes) {
    if (probability >= 1 && !features.has(feature)) return explain(description);
  }
  const auto is_available = [&](Op op) { return can_generate(features, op); };
  if (profile.focus_ops.empty() || std::ranges::any_of(profile.focus_ops, is_available)) return {};
  std::vector<std::string_view> names;
  for (const Op op : profile.focus_ops) names.push_back(get_name(op));
  return explain(fmt::format("one of the ops {}", fmt::join(names, ", ")));
}

}  // namespace temper::fuzz
