#include "runtime/model/architectures/architecture.h"

#include <algorithm>
#include <array>

#include "runtime/base/error.h"
#include "runtime/formats/printable.h"

namespace temper {
namespace {

// Mixtral precedes Llama, whose GGUF name it has.
constexpr std::array kArchitectures = {
    make_mixtral_architecture, make_llama_architecture,     make_qwen2_architecture,
    make_qwen3_architecture,   make_qwen3_moe_architecture, make_gemma2_architecture,
    make_gemma3_architecture,  make_phi3_architecture,      make_gpt_oss_architecture,
    make_bert_architecture,    make_nomic_bert_architecture};

int64_t get_extent(Dimension dimension, const ModelConfig& config) {
  switch (dimension) {
    case Dimension::none: break;
    case Dimension::hidden_size: return config.hidden_size;
    case Dimension::intermediate_size: return config.intermediate_size;
    case Dimension::head_dim: return config.head_dim;
    case Dimension::query_size: return config.head_count * config.head_dim;
    case Dimension::kv_size: return config.kv_head_count * config.head_dim;
    case Dimension::vocabulary_size: return config.vocabulary_size;
    case Dimension::context_length: return config.context_length;
    case Dimension::token_type_count: return config.token_type_count;
    case Dimension::head_count: return config.head_count;
    case Dimension::expert_count: return config.experts.count;
  }
  return 1;
}

// Returns the names by which `file` can select `architecture`.
std::vector<std::string_view> list_names(const Architecture& architecture, const ModelFile& file) {
  if (file.get_format() != ModelFormat::gguf) return architecture.model_types;
  const std::string_view key = architecture.required_gguf_key;
  if (!key.empty() && file.get_metadata().get_or<int64_t>(key, 0) == 0) return {};
  if (architecture.ollama_name.empty()) return {architecture.name};
  return {architecture.name, architecture.ollama_name};
}

}  // namespace

Extents TensorRole::get_shape(const ModelConfig& config) const {
  if (columns == Dimension::none) return {get_extent(rows, config)};
  Extents shape = get_bias_shape(config);
  shape.push_back(get_extent(columns, config));
  return shape;
}

Extents TensorRole::get_bias_shape(const ModelConfig& config) const {
  if (is_per_expert) return {config.experts.count, get_extent(rows, config)};
  return {get_extent(rows, config)};
}

const TensorRole& Architecture::get_layer_role(std::string_view role_name) const {
  return *std::ranges::find(layer_tensors, role_name, &TensorRole::name);
}

bool FusedTensor::contains(const TensorRole& role) const {
  return std::ranges::count(parts, role.name) > 0;
}

Extents Architecture::get_fused_shape(const FusedTensor& fused, const ModelConfig& config) const {
  Extents shape = {0, 0};
  for (const std::string_view part : fused.parts) {
    const Extents part_shape = get_layer_role(part).get_shape(config);
    shape = {shape[0] + part_shape[0], part_shape[1]};
  }
  return shape;
}

Architecture find_architecture(const ModelFile& file) {
  const bool is_gguf = file.get_format() == ModelFormat::gguf;
  const std::string_view key = is_gguf ? "general.architecture" : "model_type";
  const auto requested = file.get_metadata().get<std::string_view>(key);
  std::string supported_names;
  for (const auto make_architecture : kArchitectures) {
    Architecture architecture = make_architecture();
    const std::vector<std::string_view> names = list_names(architecture, file);
    if (std::ranges::count(names, requested) > 0) return architecture;
    for (const std::string_view name : names)
      (supported_names += supported_names.empty() ? "" : ", ") += name;
  }
  fail(ErrorCode::unsupported, "{}: key '{}' is '{}', and Temper runs {}",
       file.get_metadata().get_source(), key, make_printable(requested), supported_names);
}

std::string make_layer_name(int64_t layer, std::string_view role) {
  return fmt::format("blk.{}.{}", layer, role);
}

}  // namespace temper
