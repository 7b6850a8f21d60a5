#include "fuzz/targets/description.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "fuzz/generate/support.h"
#include "runtime/base/file.h"
#include "runtime/formats/strict_json.h"

namespace temper::fuzz {
namespace {

// Huge graphs take over part of the probability of faults and malformed graphs, which are never
// sent.
constexpr double kHugeGraphProbability = 0.05;
// The rank of a matrix. A target with a lower `max_rank` skips some cases.
constexpr size_t kMinGeneratedRank = 2;

using Names = std::vector<std::string_view>;

template <class Enum>
Names list_names(Enum last) {
  Names names;
  for (uint8_t value = 0; value <= static_cast<uint8_t>(last); ++value) {
    names.push_back(get_name(static_cast<Enum>(value)));
  }
  return names;
}

// A JSON list whose entries must all be known names.
class NameSet {
 public:
  NameSet(const std::optional<JsonValue>& list, const Names& known) {
    for (const JsonValue& item : list ? list->get_items() : std::vector<JsonValue>()) {
      if (std::ranges::count(known, names_.emplace_back(item.get_string())) == 0) {
        item.throw_expected(fmt::format("one of {}", fmt::join(known, ", ")));
      }
    }
  }

  bool has(std::string_view name) const { return std::ranges::count(names_, name) > 0; }

 private:
  std::vector<std::string> names_;
};

template <class Enum>
void disable_unlisted(Features& features, const JsonValue& list, Enum last) {
  const NameSet listed(list, list_names(last));
  for (uint8_t value = 0; value <= static_cast<uint8_t>(last); ++value) {
    if (!listed.has(get_name(static_cast<Enum>(value)))) features.disable(static_cast<Enum>(value));
  }
}

void read_features(JsonObject& object, Description& description) {
  const NameSet declared(
      object.find("features"),
      {"empty_extents", "extreme_values", "masks", "wild_indices", "threads", "sequences",
       "huge_graphs", "cards", "needs_cards", "single_nodes", "export", "model_traces",
       "shared_memory", "restart", "integer_operands", "softcap", "sinks"});
  description.has_cpu = !declared.has("needs_cards");

  description.accepts_single_nodes = declared.has("single_nodes");
  description.traces_models = declared.has("model_traces");
  description.can_export = declared.has("export");
  description.uses_shared_memory = declared.has("shared_memory");
  description.can_restart = declared.has("restart");

  const auto is_enabled = [&](Feature feature) {
    switch (feature) {
      case Feature::empty_extents: return declared.has("empty_extents");
      case Feature::extreme_values: return declared.has("extreme_values");
      case Feature::out_of_range_indices: return declared.has("wild_indices");
      case Feature::integer_operands: return declared.has("integer_operands");
      case Feature::softcap: return declared.has("softcap");
      case Feature::sinks: return declared.has("sinks");
      case Feature::threads: return declared.has("threads");
      case Feature::sequences: return declared.has("sequences");
      case Feature::gpus:
      case Feature::pins: return declared.has("cards") || declared.has("needs_cards");
      case Feature::infinite_masks: return declared.has("masks") || declared.has("extreme_values");
      case Feature::huge_graphs: return declared.has("huge_graphs");
      case Feature::fusion_patterns:
      case Feature::repeats: return !description.accepts_single_nodes;
      case Feature::long_ranges:
      case Feature::production_sizes:
      case Feature::realistic_values:
      case Feature::broadcasts:
      case Feature::strided_operands:
      case Feature::extra_outputs:
      case Feature::shuffled_nodes: return true;
      default: return false;  // The protocol cannot express it.
    }
  };
  for (uint8_t value = 0; value <= static_cast<uint8_t>(kLastFeature); ++value) {
    if (!is_enabled(Feature{value})) description.supported.disable(Feature{value});
  }
}

gpu::Capability read_min_capability(const JsonValue& value) {
  const uint64_t level = value.get_unsigned();
  if (level > 999) value.throw_expected("a capability times ten, such as 80");
  return {static_cast<int>(level / 10), static_cast<int>(level % 10)};
}

double read_tolerance(const JsonValue& value) {
  const double error = value.get_number();
  if (!std::isfinite(error) || error < 0) value.throw_expected("a finite number from 0 up");
  return error;
}

std::map<Op, reference::Tolerance> read_tolerances(const JsonValue& value) {
  std::map<Op, reference::Tolerance> errors;
  JsonObject ops(value);
  for (const std::string_view name : list_names(kLastOp)) {
    const std::optional<JsonValue> entry = ops.find(name);
    if (!entry) continue;
    JsonObject object(*entry);
    reference::Tolerance& tolerance = errors[*parse_op(name)];
    object.read("relative", tolerance.relative, read_tolerance);
    object.read("absolute", tolerance.absolute, read_tolerance);
    object.reject_unknown_keys();
  }
  ops.reject_unknown_keys();
  return errors;
}

std::vector<std::string> read_file_paths(const JsonValue& list) {
  return list.get_list([](const JsonValue& item) {
    if (!is_file(item.get_string())) item.throw_expected("the path of an existing file");
    return item.get_string();
  });
}

Contract read_contract(const JsonValue& value) {
  Contract contract;
  JsonObject object(value);
  object.read("f32", contract.f32,
              [](const JsonValue& name) { return name.get_enum(Precision::tf32x3); });
  object.read("tensor_cores", contract.tensor_cores, &JsonValue::get_boolean);
  object.read("rounds_activations", contract.relaxations.rounds_activations,
              &JsonValue::get_boolean);
  object.read("quantizes_activations", contract.relaxations.quantizes_activations,
              &JsonValue::get_boolean);
  object.read("f16_attention", contract.relaxations.f16_attention, &JsonValue::get_boolean);
  object.read("rotation_error", contract.relaxations.rotation_error, read_tolerance);
  object.read("rounds_products", contract.relaxations.rounds_products, &JsonValue::get_boolean);
  object.read("excess_precision", contract.relaxations.excess_precision, &JsonValue::get_boolean);
  object.read("reproducible", contract.reproducible, &JsonValue::get_boolean);
  object.read("finite_only", contract.relaxations.finite_only, &JsonValue::get_boolean);
  object.read("errors", contract.tolerances, read_tolerances);
  object.reject_unknown_keys();
  return contract;
}

}  // namespace

void Description::restrict_generator(GeneratorOptions& generator) const {
  check_ops_can_be_generated(supported, name);
  generator.supported = supported;
  Profile& profile = generator.profile;
  if (profile.huge_graph_probability > 0) {
    profile.huge_graph_probability =
        std::max(profile.huge_graph_probability, kHugeGraphProbability);
  }
  if (!uses_shared_memory) {
    // The values of a case with this budget stay within the limit of hexadecimal transport.
    constexpr double kMaxSeconds = 0.064;
    profile.max_production_seconds = std::min(profile.max_production_seconds, kMaxSeconds);
    profile.min_production_seconds = std::min(profile.min_production_seconds, kMaxSeconds / 4);
  }
  if (!has_cpu) profile.gpu_probability = 1;
  if (!accepts_single_nodes) return;
  // Generate one node with its operands, of any supported op.
  static const std::vector<Op> all_ops = Features().list_ops();
  generator.node_count_limit = 3;
  if (profile.focus_ops.empty()) profile.focus_ops = all_ops;
}

Description parse_description(std::string_view text) {
  Description description;
  read_document(text, "its description", [&](JsonObject& object) {
    if (const JsonValue protocol = object.require("protocol");
        protocol.get_unsigned() != kProtocolVersion) {
      protocol.throw_expected(
          fmt::format("{}, the only protocol version supported", kProtocolVersion));
    }
    description.name = object.require("name").get_string();
    description.version = object.require("version").get_string();
    disable_unlisted(description.supported, object.require("ops"), kLastOp);
    disable_unlisted(description.supported, object.require("types"), ElementType::q8_activation);
    object.read("max_rank", description.max_rank, &JsonValue::get_unsigned);
    description.supported.max_rank = std::clamp(description.max_rank, kMinGeneratedRank, kMaxRank);
    object.read("files", description.files, read_file_paths);
    object.read("oldest_card", description.supported.min_capability, read_min_capability);
    read_features(object, description);
    object.read("contract", description.contract, read_contract);
    object.reject_unknown_keys();
  });
  return description;
}

}  // namespace temper::fuzz
