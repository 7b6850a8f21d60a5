#include <fmt/format.h>

#include <cmath>

#include "fuzz/case/case_file.h"
#include "fuzz/case/hex.h"
#include "runtime/formats/json_writer.h"
#include "runtime/graph/attribute_schema.h"

namespace temper::fuzz {
namespace {

std::string format_string(std::string_view text) { return JsonText(text).get_text(); }

std::string format_number(double value) {
  if (std::isnan(value)) return format_string("nan");
  if (std::isinf(value)) return format_string(value > 0 ? "inf" : "-inf");
  // Without a decimal point, negative zero would be parsed as an integer.
  return value == 0 && std::signbit(value) ? "-0.0" : fmt::to_string(value);
}

template <class Items, class Write>
std::string format_list(const Items& items, Write write) {
  std::string list = "[";
  for (const auto& item : items) list.append(list.size() > 1 ? ", " : "").append(write(item));
  return list + ']';
}

// Formats a JSON object with the spaces and line breaks that make a case easy to edit.
class ObjectFormatter {
 public:
  // If `indent` is not empty, each member is written on its own line.
  explicit ObjectFormatter(std::string indent = "") : indent_(std::move(indent)) {}

  ObjectFormatter& add_json(std::string_view key, std::string_view value) {
    if (!members_.empty()) members_ += indent_.empty() ? ", " : ",\n";
    members_.append(indent_).append("\"").append(key).append("\": ").append(value);
    return *this;
  }
  ObjectFormatter& add_string(std::string_view key, std::string_view value) {
    return add_json(key, format_string(value));
  }
  ObjectFormatter& add_integer(std::string_view key, std::integral auto value) {
    return add_json(key, fmt::to_string(value));
  }

  // These two add no member if `value` is empty.
  template <class Integer>
  ObjectFormatter& add_integer(std::string_view key, std::optional<Integer> value) {
    return value ? add_integer(key, *value) : *this;
  }
  ObjectFormatter& add_object(std::string_view key, const ObjectFormatter& value) {
    return value.members_.empty() ? *this : add_json(key, value.to_string());
  }

  std::string to_string() const {
    return indent_.empty() ? '{' + members_ + '}'
                           : "{\n" + members_ + '\n' + indent_.substr(2) + '}';
  }

 private:
  std::string indent_;
  std::string members_;
};

std::string format_attribute(const std::string& name) { return format_string(name); }
std::string format_attribute(int64_t value) { return std::to_string(value); }
std::string format_attribute(RopePairing pairing) { return format_string(get_name(pairing)); }
std::string format_attribute(const std::vector<int64_t>& values) {
  return fmt::format("[{}]", fmt::join(values, ", "));
}
// Returns the shortest decimal that parses back to `value`.
std::string format_attribute(float value) {
  return std::isnormal(value) ? fmt::to_string(value) : format_number(value);
}

ObjectFormatter write_node_expectation(const NodeExpectation& expect) {
  ObjectFormatter object;
  if (expect.device_kind) object.add_string("on", get_name(*expect.device_kind));
  if (expect.kernel) object.add_string("kernel", *expect.kernel);
  if (expect.precision) object.add_string("precision", get_name(*expect.precision));
  return object;
}

std::string write_node(const CaseNode& node) {
  ObjectFormatter object;
  object.add_string("id", node.id).add_string("op", node.op);
  if (!node.inputs.empty()) object.add_json("in", format_list(node.inputs, format_string));
  for_each_attribute([&](const auto& field) {
    if (const auto& value = node.*field.named_value)
      object.add_json(field.name, format_attribute(*value));
  });
  if (node.precision) object.add_string("precision", get_name(*node.precision));
  if (node.values) {
    object.add_json("values", format_list(*node.values, format_number));
  } else if (node.data) {
    object.add_json("data", '"' + to_hex(*node.data) + '"');
  } else if (node.fill != Fill::normal) {
    object.add_string("fill", get_name(node.fill));
  }
  if (node.repeat != 1) object.add_integer("repeat", node.repeat);
  if (node.device == Pin::host) object.add_string("device", "cpu");
  if (node.device > Pin::none) object.add_integer("device", static_cast<int32_t>(node.device));
  if (node.output) object.add_json("output", "true");
  return object.add_object("expect", write_node_expectation(node.expect)).to_string();
}

template <class Items, class Write>
std::string format_multiline_list(const Items& items, Write write, const std::string& indent) {
  std::string list = "[";
  for (const auto& item : items) {
    list.append(list.size() > 1 ? ",\n  " : "\n  ").append(indent).append(write(item));
  }
  return list + '\n' + indent + ']';
}

void write_outcomes(ObjectFormatter& object, const CaseGraph& graph) {
  const auto write_outcome = [](Outcome outcome) { return format_string(get_name(outcome)); };
  if (graph.expect.size() != 1) {
    object.add_json("expect", format_list(graph.expect, write_outcome));
  } else if (!graph.expect.front().is_ok()) {
    object.add_json("expect", write_outcome(graph.expect.front()));
  }
}

void write_graph(ObjectFormatter& object, const CaseGraph& graph, uint64_t default_seed,
                 const std::string& indent) {
  if (graph.seed != default_seed) object.add_integer("seed", graph.seed);
  object.add_json("nodes", format_multiline_list(graph.nodes, write_node, indent));
  write_outcomes(object, graph);
  if (graph.expected_error_node) object.add_string("blames", *graph.expected_error_node);
  if (graph.rerun_milliseconds != 0) object.add_integer("rerun_ms", graph.rerun_milliseconds);
  if (graph.is_plan_only) object.add_json("plan_only", "true");
}

ObjectFormatter write_sampler_settings(const reference::SamplerSettings& settings) {
  const reference::SamplerSettings defaults;
  ObjectFormatter object;
  if (settings.repeat_last_n != defaults.repeat_last_n) {
    object.add_integer("repeat_last_n", settings.repeat_last_n);
  }
  if (settings.top_k != defaults.top_k) object.add_integer("top_k", settings.top_k);
  for (const auto& [name, value] : kSamplerFields) {
    if (settings.*value != defaults.*value) object.add_json(name, format_number(settings.*value));
  }
  if (settings.logit_bias.empty()) return object;
  return object.add_json("logit_bias", format_list(settings.logit_bias, [](const auto& entry) {
                           return fmt::format("[{}, {}]", entry.first, format_number(entry.second));
                         }));
}

ObjectFormatter write_sampler(const SamplerCase& sampler) {
  return ObjectFormatter()
      .add_integer("vocabulary", sampler.vocabulary_size)
      .add_string("pattern", get_name(sampler.pattern))
      .add_json("scale", format_number(sampler.logit_scale))
      .add_json("offset", format_number(sampler.logit_offset))
      .add_integer("history", sampler.history_length)
      .add_integer("draws", sampler.draw_count)
      .add_object("sampling", write_sampler_settings(sampler.settings));
}

std::string write_added_token(const reference::AddedTokenSettings& token) {
  ObjectFormatter object;
  object.add_string("content", token.content);
  for (const auto& [name, value] : kAddedTokenFlags) {
    if (token.*value) object.add_json(name, "true");
  }
  return object.to_string();
}

ObjectFormatter write_tokenizer(const TokenizerCase& tokenizer) {
  ObjectFormatter object;
  object.add_string("family", get_name(tokenizer.family))
      .add_string("source", get_name(tokenizer.source))
      .add_integer("merges", tokenizer.merge_count);
  if (tokenizer.filler_count != 0) object.add_integer("fillers", tokenizer.filler_count);
  if (tokenizer.normalization != reference::Normalization::none) {
    object.add_string("normalizer", get_name(tokenizer.normalization));
  }
  if (tokenizer.adds_prefix_space) object.add_json("prefix_space", "true");
  if (!tokenizer.added_tokens.empty()) {
    object.add_json("added_tokens", format_list(tokenizer.added_tokens, write_added_token));
  }
  return object.add_string("text", tokenizer.text);
}

std::string write_request(const TraceRequest& request) {
  ObjectFormatter object;
  if (request.delay_step_count != 0) object.add_integer("wait", request.delay_step_count);
  if (request.prefix_token_count != 0) object.add_integer("keep", request.prefix_token_count);
  object.add_json("prompt", format_attribute(request.prompt));
  object.add_integer("max_tokens", request.max_tokens);
  if (!request.stop_strings.empty())
    object.add_json("stop", format_list(request.stop_strings, format_string));
  object.add_object("sampling", write_sampler_settings(request.sampling));
  return object.add_integer("cancel_after", request.cancel_after_step_count).to_string();
}

ObjectFormatter write_model(const ModelCase& model) {
  const ModelCase defaults;
  ObjectFormatter object;
  object.add_string("architecture", model.architecture).add_string("type", model.type);
  if (model.corruption != defaults.corruption)
    object.add_string("flaw", get_name(model.corruption));
  for (const auto& [name, value, min_value] : kModelFields) {
    if (model.*value != defaults.*value) object.add_integer(name, model.*value);
  }
  if (model.has_tied_embeddings) object.add_json("tied", "true");
  if (model.has_biases) object.add_json("biases", "true");
  if (!model.settings.empty())
    object.add_json("settings", format_list(model.settings, format_string));
  if (model.is_directory) object.add_json("directory", "true");
  if (model.has_alternative_layout) object.add_json("alternative_layout", "true");
  if (!model.quantization.empty()) object.add_string("quantize", model.quantization);
  if (model.cache_type != defaults.cache_type)
    object.add_string("cache", get_name(model.cache_type));
  return object.add_integer("gpu_layers", model.gpu_layer_count);
}

ObjectFormatter write_faults(const Faults& faults) {
  ObjectFormatter object;
  for (const NumberedFault& fault : kNumberedFaults)
    object.add_integer(fault.name, faults.*fault.call_index);
  if (faults.corrupt_peer_copies) object.add_json("corrupt_peer_copies", "true");
  return object.add_object(
      "properties", ObjectFormatter()
                        .add_integer("shared_memory", faults.properties.shared_memory)
                        .add_integer("multiprocessors", faults.properties.multiprocessor_count)
                        .add_integer("warp_size", faults.properties.warp_size)
                        .add_integer("threads_per_block", faults.properties.threads_per_block));
}

ObjectFormatter write_limits(const Limits& limits) {
  ObjectFormatter object;
  if (limits.nodes != Limits{}.nodes) object.add_integer("nodes", limits.nodes);
  if (limits.bytes != Limits{}.bytes) object.add_integer("bytes", limits.bytes);
  return object;
}

// Writes the members of a case that has no graphs.
void write_component_under_test(ObjectFormatter& object, const Case& test_case) {
  object.add_integer("seed", test_case.graphs.front().seed);
  if (test_case.sampler) object.add_object("sampler", write_sampler(*test_case.sampler));
  if (test_case.tokenizer) object.add_object("tokenizer", write_tokenizer(*test_case.tokenizer));
  if (test_case.model) object.add_object("model", write_model(*test_case.model));
  if (test_case.model && !test_case.model->requests.empty()) {
    object.add_json("requests",
                    format_multiline_list(test_case.model->requests, write_request, "  "));
  }
  write_outcomes(object, test_case.graphs.front());
}

}  // namespace

std::string format_case(const Case& test_case) {
  ObjectFormatter object("  ");
  object.add_integer("format", kCaseFormat);
  if (!test_case.about.empty()) object.add_string("about", test_case.about);
  if (test_case.rig.kind != RigKind::cpu) object.add_string("rig", to_string(test_case.rig));
  if (test_case.thread_count != 1) object.add_integer("threads", test_case.thread_count);
  if (test_case.max_instruction_set)
    object.add_string("instructions", get_name(*test_case.max_instruction_set));
  object.add_integer("packed_rows", test_case.packed_row_count);
  if (test_case.threshold_divisor != 1)
    object.add_integer("threshold_divisor", test_case.threshold_divisor);
  object.add_integer("stream_order", test_case.stream_order_seed);
  if (test_case.compiled_capability)
    object.add_string("image", to_string(*test_case.compiled_capability));
  object.add_object("faults", write_faults(test_case.faults));
  if (test_case.reserved_node_count != 0)
    object.add_integer("reserve", test_case.reserved_node_count);
  object.add_object("limits", write_limits(test_case.limits));
  if (test_case.f32_default) object.add_string("f32", get_name(*test_case.f32_default));
  if (test_case.check_budget != kDefaultCheckBudget) {
    object.add_integer("check_budget", test_case.check_budget);
  }

  const CaseGraph& first = test_case.graphs.front();
  test_case.has_graphs() ? write_graph(object, first, 0, "  ")
                         : write_component_under_test(object, test_case);
  if (test_case.graphs.size() > 1) {
    object.add_json(
        "then", format_list(std::span(test_case.graphs).subspan(1), [&](const CaseGraph& graph) {
          ObjectFormatter later_graph("    ");
          write_graph(later_graph, graph, first.seed, "    ");
          return later_graph.to_string();
        }));
  }
  return object.to_string() + '\n';
}

}  // namespace temper::fuzz
