#include <cmath>

#include "fuzz/case/case_file.h"
#include "fuzz/case/hex.h"
#include "runtime/base/arithmetic.h"
#include "runtime/base/units.h"
#include "runtime/formats/strict_json.h"
#include "runtime/graph/attribute_schema.h"
#include "runtime/text/text_file.h"

namespace temper::fuzz {
namespace {

constexpr uint64_t kMaxThreads = 1024;
constexpr uint64_t kMaxDrawCount = 1'000'000;

// Returns a reader of integers in [`minimum`, `maximum`].
auto make_count_reader(uint64_t minimum, uint64_t maximum) {
  return [=](const JsonValue& value) {
    if (value.get_unsigned() < minimum || value.get_unsigned() > maximum) {
      value.throw_expected(fmt::format("from {} to {}", minimum, maximum));
    }
    return value.get_unsigned();
  };
}

std::vector<int64_t> read_integers(const JsonValue& value) {
  return value.get_list(&JsonValue::get_integer);
}

float read_float(const JsonValue& value) { return static_cast<float>(value.get_number()); }

Precision read_precision(const JsonValue& value) { return value.get_enum(Precision::tf32x3); }

uint64_t read_byte_count(const JsonValue& value) {
  return value.is_string() ? value.parse_with(parse_bytes) : value.get_unsigned();
}

Pin read_pin(const JsonValue& value) {
  if (value.is_string() && value.get_string() == "cpu") return Pin::host;
  if (value.is_string() || value.get_integer() < 0 || value.get_integer() > INT32_MAX) {
    value.throw_expected("the index of a GPU, or \"cpu\"");
  }
  return pin_to_gpu(static_cast<int32_t>(value.get_integer()));
}

NodeExpectation read_node_expectation(const JsonValue& value) {
  JsonObject object(value);
  NodeExpectation expect;
  object.read("on", expect.device_kind, [](const JsonValue& device_kind) {
    return device_kind.get_enum(NodeExpectation::DeviceKind::gpu);
  });
  object.read("kernel", expect.kernel, &JsonValue::get_string);
  object.read("precision", expect.precision, read_precision);
  object.reject_unknown_keys();
  return expect;
}

// Returns the element count of `shape`, or nullopt if an extent is negative or the count overflows.
std::optional<int64_t> count_values(const std::vector<int64_t>& shape) {
  std::optional<int64_t> count = 1;
  for (const int64_t extent : shape) {
    count = count && extent >= 0 ? checked_multiply(*count, extent) : std::nullopt;
  }
  return count;
}

std::vector<double> read_values(const JsonValue& value, const CaseNode& leaf) {
  const std::optional<ElementType> type = parse_element_type(leaf.type.value_or("f32"));
  if (type && !is_scalar(*type))
    value.throw_invalid("a block format requires `fill` or `data`; `values` is not supported");
  std::vector<double> values = value.get_list([&](const JsonValue& item) {
    const double number = item.get_number();
    const bool is_i32 = std::trunc(number) == number && number >= INT32_MIN && number <= INT32_MAX;
    if (type == ElementType::i32 && !is_i32) item.throw_expected("a 32-bit integer");
    if (type == ElementType::boolean && number != 0 && number != 1) item.throw_expected("0 or 1");
    return number;
  });
  const std::optional<int64_t> count = leaf.shape ? count_values(*leaf.shape) : std::nullopt;
  if (count && *count != std::ssize(values)) {
    value.throw_invalid(
        fmt::format("expected {} values for the shape, got {}", *count, values.size()));
  }
  return values;
}

std::vector<std::byte> read_bytes(const JsonValue& value, const CaseNode& leaf) {
  std::optional<std::vector<std::byte>> bytes = from_hex(value.get_string());
  if (!bytes) value.throw_invalid("expected two hexadecimal digits for each byte");
  const std::optional<ElementType> type = parse_element_type(leaf.type.value_or("f32"));
  const std::optional<int64_t> count = leaf.shape ? count_values(*leaf.shape) : std::nullopt;
  if (type && count) {
    const std::optional<int64_t> size =
        checked_multiply(*count / get_block_size(*type), get_block_bytes(*type));
    if (size && *size != std::ssize(*bytes)) {
      value.throw_invalid(
          fmt::format("expected {} bytes for the type and shape, got {}", *size, bytes->size()));
    }
  }
  return std::move(*bytes);
}

void read_leaf_data(JsonObject& object, CaseNode& node) {
  const std::optional<Op> op = parse_op(node.op);
  bool is_given = false;
  const auto read_key = [&](std::string_view key, auto& target, const auto& read) {
    const std::optional<JsonValue> value = object.find(key);
    if (!value) return;
    if (std::exchange(is_given, true))
      value->throw_invalid("give either `fill` or `values` or `data`");
    if (op && get_definition(*op).kind != OpKind::leaf) {
      value->throw_invalid("only `input`, `weights` and `state` nodes have data");
    }
    target = read(*value);
  };
  read_key("values", node.values, [&](const JsonValue& value) { return read_values(value, node); });
  read_key("data", node.data, [&](const JsonValue& value) { return read_bytes(value, node); });
  read_key("fill", node.fill, [](const JsonValue& value) { return value.get_enum(kLastFill); });
}

void read_attribute(const JsonValue& value, std::string& to) { to = value.get_string(); }
void read_attribute(const JsonValue& value, std::vector<int64_t>& to) { to = read_integers(value); }
void read_attribute(const JsonValue& value, int64_t& to) { to = value.get_integer(); }
void read_attribute(const JsonValue& value, float& to) { to = read_float(value); }
void read_attribute(const JsonValue& value, RopePairing& to) {
  to = value.get_enum(kLastRopePairing);
}

CaseNode read_node(const JsonValue& value) {
  JsonObject object(value);
  CaseNode node;
  node.id = object.require("id").get_string();
  node.op = object.require("op").get_string();
  object.read("in", node.inputs, &JsonValue::get_strings);
  for_each_attribute([&](const auto& field) {
    const std::optional<JsonValue> attribute = object.find(field.name);
    if (attribute) read_attribute(*attribute, (node.*field.named_value).emplace());
  });
  read_leaf_data(object, node);
  object.read("device", node.device, read_pin);
  object.read("precision", node.precision, read_precision);
  object.read("repeat", node.repeat, &JsonValue::get_unsigned);
  object.read("output", node.output, &JsonValue::get_boolean);
  object.read("expect", node.expect, read_node_expectation);
  object.reject_unknown_keys();
  return node;
}

Outcome read_outcome(const JsonValue& value) {
  const std::optional<Outcome> outcome = parse_outcome(value.get_string());
  if (!outcome) value.throw_expected(R"("ok" or an error code, such as "invalid_graph")");
  return *outcome;
}

std::vector<Outcome> read_outcomes(const JsonValue& value) {
  if (!value.is_list()) return {read_outcome(value)};
  if (value.get_items().empty()) value.throw_expected("at least one outcome");
  return value.get_list(read_outcome);
}

void read_seed_and_outcomes(JsonObject& object, CaseGraph& graph) {
  object.read("seed", graph.seed, &JsonValue::get_unsigned);
  object.read("expect", graph.expect, read_outcomes);
}

CaseGraph read_graph(JsonObject& object, uint64_t default_seed) {
  CaseGraph graph{.nodes = object.require("nodes").get_list(read_node), .seed = default_seed};
  read_seed_and_outcomes(object, graph);
  object.read("blames", graph.expected_error_node, &JsonValue::get_string);
  object.read("rerun_ms", graph.rerun_milliseconds, &JsonValue::get_unsigned);
  object.read("plan_only", graph.is_plan_only, &JsonValue::get_boolean);
  return graph;
}

std::vector<CaseGraph> read_graphs(JsonObject& object) {
  std::vector<CaseGraph> graphs = {read_graph(object, 0)};
  if (const std::optional<JsonValue> later_graphs = object.find("then")) {
    for (const JsonValue& item : later_graphs->get_items()) {
      JsonObject graph(item);
      graphs.push_back(read_graph(graph, graphs.front().seed));
      graph.reject_unknown_keys();
    }
  }
  return graphs;
}

double read_finite_number(const JsonValue& value) {
  if (!std::isfinite(value.get_number())) value.throw_expected("a finite number");
  return value.get_number();
}

reference::SamplerSettings read_sampler_settings(const JsonValue& value) {
  JsonObject object(value);
  reference::SamplerSettings settings;
  object.read("repeat_last_n", settings.repeat_last_n, &JsonValue::get_integer);
  object.read("top_k", settings.top_k, &JsonValue::get_integer);
  for (const SamplerField& field : kSamplerFields) {
    object.read(field.name, settings.*field.value, read_finite_number);
  }
  if (const std::optional<JsonValue> biases = object.find("logit_bias")) {
    for (const JsonValue& entry : biases->get_items()) {
      const std::vector<JsonValue> pair = entry.get_items();
      if (pair.size() != 2) entry.throw_expected("a token id and a bias");
      const uint64_t token = make_count_reader(0, kMaxModelFieldValue)(pair[0]);
      settings.logit_bias[static_cast<int64_t>(token)] = read_finite_number(pair[1]);
    }
  }
  object.reject_unknown_keys();
  return settings;
}

SamplerCase read_sampler(const JsonValue& value) {
  JsonObject object(value);
  SamplerCase sampler;
  object.read("sampling", sampler.settings, read_sampler_settings);
  object.read("vocabulary", sampler.vocabulary_size, make_count_reader(1, kMaxModelFieldValue));
  object.read("pattern", sampler.pattern,
              [](const JsonValue& name) { return name.get_enum(kLastLogitPattern); });
  object.read("scale", sampler.logit_scale, read_finite_number);
  object.read("offset", sampler.logit_offset, read_finite_number);
  object.read("history", sampler.history_length, make_count_reader(0, kMaxModelFieldValue));
  object.read("draws", sampler.draw_count, make_count_reader(1, kMaxDrawCount));
  object.reject_unknown_keys();
  return sampler;
}

reference::AddedTokenSettings read_added_token(const JsonValue& value) {
  JsonObject object(value);
  reference::AddedTokenSettings token{object.require("content").get_string()};
  if (token.content.empty()) value.throw_expected("a token with content");
  for (const AddedTokenFlag& flag : kAddedTokenFlags) {
    object.read(flag.name, token.*flag.value, &JsonValue::get_boolean);
  }
  object.reject_unknown_keys();
  return token;
}

TokenizerCase read_tokenizer(const JsonValue& value) {
  JsonObject object(value);
  TokenizerCase tokenizer;
  object.read("family", tokenizer.family,
              [](const JsonValue& name) { return name.get_enum(reference::kLastTokenizerFamily); });
  object.read("source", tokenizer.source,
              [](const JsonValue& name) { return name.get_enum(kLastVocabularySource); });
  object.read("merges", tokenizer.merge_count, make_count_reader(0, kMaxModelFieldValue));
  object.read("fillers", tokenizer.filler_count, make_count_reader(0, kMaxModelFieldValue));
  object.read("normalizer", tokenizer.normalization,
              [](const JsonValue& name) { return name.get_enum(reference::kLastNormalization); });
  object.read("prefix_space", tokenizer.adds_prefix_space, &JsonValue::get_boolean);
  object.read("added_tokens", tokenizer.added_tokens,
              [](const JsonValue& tokens) { return tokens.get_list(read_added_token); });
  tokenizer.text = object.require("text").get_string();
  object.reject_unknown_keys();
  return tokenizer;
}

std::string read_model_setting(const JsonValue& value) {
  if (value.get_string().find('=') == std::string::npos) value.throw_expected("KEY=VALUE");
  return value.get_string();
}

TraceRequest read_request(const JsonValue& value) {
  JsonObject object(value);
  TraceRequest request;
  object.read("wait", request.delay_step_count, &JsonValue::get_unsigned);
  object.read("keep", request.prefix_token_count, &JsonValue::get_unsigned);
  object.read("prompt", request.prompt, read_integers);
  object.read("max_tokens", request.max_tokens, &JsonValue::get_unsigned);
  object.read("stop", request.stop_strings, &JsonValue::get_strings);
  object.read("cancel_after", request.cancel_after_step_count, &JsonValue::get_unsigned);
  object.read("sampling", request.sampling, read_sampler_settings);
  object.reject_unknown_keys();
  return request;
}

ModelCase read_model(const JsonValue& value) {
  JsonObject object(value);
  ModelCase model;
  object.read("architecture", model.architecture, &JsonValue::get_string);
  object.read("type", model.type, &JsonValue::get_string);
  for (const ModelField& field : kModelFields) {
    object.read(field.name, model.*field.value,
                make_count_reader(field.min_value, kMaxModelFieldValue));
  }
  object.read("tied", model.has_tied_embeddings, &JsonValue::get_boolean);
  object.read("biases", model.has_biases, &JsonValue::get_boolean);
  object.read("settings", model.settings,
              [](const JsonValue& settings) { return settings.get_list(read_model_setting); });
  object.read("directory", model.is_directory, &JsonValue::get_boolean);
  object.read("alternative_layout", model.has_alternative_layout, &JsonValue::get_boolean);
  object.read("quantize", model.quantization, &JsonValue::get_string);
  object.read("flaw", model.corruption,
              [](const JsonValue& name) { return name.get_enum(kLastModelCorruption); });
  object.read("cache", model.cache_type,
              [](const JsonValue& name) { return name.get_enum(ElementType::q8_activation); });
  object.read("gpu_layers", model.gpu_layer_count, &JsonValue::get_unsigned);
  object.reject_unknown_keys();
  return model;
}

gpu::PropertyOverrides read_properties(const JsonValue& value) {
  JsonObject object(value);
  gpu::PropertyOverrides properties;
  object.read("shared_memory", properties.shared_memory, &JsonValue::get_integer);
  object.read("multiprocessors", properties.multiprocessor_count, &JsonValue::get_integer);
  object.read("warp_size", properties.warp_size, &JsonValue::get_integer);
  object.read("threads_per_block", properties.threads_per_block, &JsonValue::get_integer);
  object.reject_unknown_keys();
  return properties;
}

Faults read_faults(const JsonValue& value) {
  JsonObject object(value);
  Faults faults;
  for (const NumberedFault& fault : kNumberedFaults) {
    object.read(fault.name, faults.*fault.call_index, &JsonValue::get_unsigned);
  }
  object.read("corrupt_peer_copies", faults.corrupt_peer_copies, &JsonValue::get_boolean);
  object.read("properties", faults.properties, read_properties);
  object.reject_unknown_keys();
  return faults;
}

Limits read_limits(const JsonValue& value) {
  JsonObject object(value);
  Limits limits;
  object.read("nodes", limits.nodes, &JsonValue::get_unsigned);
  object.read("bytes", limits.bytes, read_byte_count);
  object.reject_unknown_keys();
  return limits;
}

gpu::Capability read_capability(const JsonValue& value) {
  const std::optional<gpu::Capability> capability = gpu::parse_capability(value.get_string());
  if (!capability) value.throw_expected("a capability, such as \"7.5\"");
  return *capability;
}

uint64_t read_thread_count(const JsonValue& value) {
  if (value.get_unsigned() > kMaxThreads)
    value.throw_expected(fmt::format("at most {}", kMaxThreads));
  return value.get_unsigned();
}

uint64_t read_threshold_divisor(const JsonValue& value) {
  if (value.get_unsigned() < 1 || value.get_unsigned() > 65'536)
    value.throw_expected("from 1 to 65536");
  return value.get_unsigned();
}

Case read_root(JsonObject& object) {
  if (const JsonValue format = object.require("format"); format.get_unsigned() != kCaseFormat) {
    format.throw_expected(fmt::format("{}, the format that this version reads", kCaseFormat));
  }

  Case test_case;
  object.read("about", test_case.about, &JsonValue::get_string);
  object.read("rig", test_case.rig, [](const JsonValue& rig) { return rig.parse_with(parse_rig); });
  object.read("threads", test_case.thread_count, read_thread_count);
  object.read("instructions", test_case.max_instruction_set,
              [](const JsonValue& set) { return set.get_enum(InstructionSet::avx512_vnni); });
  object.read("packed_rows", test_case.packed_row_count, &JsonValue::get_unsigned);
  object.read("threshold_divisor", test_case.threshold_divisor, read_threshold_divisor);
  object.read("stream_order", test_case.stream_order_seed, &JsonValue::get_unsigned);
  object.read("image", test_case.compiled_capability, read_capability);
  object.read("faults", test_case.faults, read_faults);
  object.read("reserve", test_case.reserved_node_count, &JsonValue::get_unsigned);
  object.read("limits", test_case.limits, read_limits);
  object.read("f32", test_case.f32_default, read_precision);
  object.read("model", test_case.model, read_model);
  if (test_case.has_graphs()) object.read("sampler", test_case.sampler, read_sampler);
  if (test_case.has_graphs()) object.read("tokenizer", test_case.tokenizer, read_tokenizer);
  object.read("check_budget", test_case.check_budget, make_count_reader(0, uint64_t{1} << 53));
  if (test_case.has_graphs()) {
    test_case.graphs = read_graphs(object);
  } else {
    read_seed_and_outcomes(object, test_case.graphs.front());
  }
  if (test_case.model) {
    object.read("requests", test_case.model->requests,
                [](const JsonValue& requests) { return requests.get_list(read_request); });
  }
  object.reject_unknown_keys();
  return test_case;
}

}  // namespace

Case parse_case(std::string_view text, const std::string& source) {
  Case test_case;
  read_document(text, source, [&](JsonObject& root) { test_case = read_root(root); });
  return test_case;
}

Case read_case(const std::string& path) {
  return parse_case(read_text(path, JsonDocument::kMaxBytes), path);
}

}  // namespace temper::fuzz
