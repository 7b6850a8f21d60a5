// Chooses a format for each tensor to minimize the error within a size budget.
//
// A tensor's loss is its relative squared error, measured on a sample of its rows in every format,
// times a weight for its role. Losses are additive, so the search starts from the smallest formats
// and applies upgrades greedily, by loss reduction per byte.
#include <algorithm>
#include <array>
#include <map>

#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/formats/gguf.h"
#include "runtime/quantize/codec.h"
#include "runtime/quantize/quantize.h"

namespace temper {
namespace {

using enum ElementType;

// In ascending order of size.
constexpr std::array kCandidateTypes = {q2_k, q3_k, q4_k, q4_0, q4_1, q5_k, q5_0, q5_1, q6_k, q8_0};
constexpr int64_t kSampleValueCount = 16'384;
// When an upgrade does not fit, its tensor's format is fixed and the search continues, at most this
// many times.
constexpr int kMaxRoundCount = 16;

// The KL divergence that a relative squared error of 1 in all tensors of a role would cause, to
// first order. docs/quantize.md says how they were measured.
double get_role_weight(std::string_view name, bool is_tied) {
  constexpr double kOutput = 10;
  constexpr double kEmbedding = 1.8;
  if (name == "output.weight") return kOutput;
  if (name == "token_embd.weight") return is_tied ? kOutput + kEmbedding : kEmbedding;
  constexpr std::pair<std::string_view, double> kRoles[] = {
      {".attn_q.", 1.5},  {".attn_k.", 1.7}, {".attn_v.", 5.7}, {".attn_output.", 1.6},
      {".ffn_gate", 2.1}, {".ffn_up", 4.8},  {".ffn_down", 7.2}};
  for (const auto& [role, weight] : kRoles) {
    if (name.find(role) != std::string_view::npos) return weight;
  }
  return kRoles[std::size(kRoles) - 1].second;
}

// Returns the name without its layer prefix: "attn_q.weight" for "blk.3.attn_q.weight".
std::string_view get_role(std::string_view name) {
  return name.starts_with("blk.") ? name.substr(name.find('.', 4) + 1) : name;
}

std::vector<float> sample_rows(const StoredTensor& tensor) {
  const int64_t column_count = tensor.type.shape.back();
  const int64_t row_count = tensor.type.get_element_count() / column_count;
  const int64_t sample_row_count =
      std::clamp<int64_t>(kSampleValueCount / column_count, 1, row_count);
  const SharedBytes bytes = tensor.read();
  std::vector<float> sample(sample_row_count * column_count);
  for (int64_t row = 0; row < sample_row_count; ++row) {
    read_rows(tensor, bytes, row * row_count / sample_row_count,
              std::span(sample).subspan(row * column_count, column_count));
  }
  return sample;
}

double compute_relative_error(std::span<const float> values, ElementType type,
                              const WeightEncoder& encoder) {
  std::vector<std::byte> bytes(TensorType{type, {std::ssize(values)}}.get_size_bytes());
  if (!encoder.encode(values, bytes.data())) return 1;
  std::vector<float> decoded(values.size());
  decode_weights(type, bytes.data(), decoded);
  double error = 0;
  double energy = 0;
  for (size_t index = 0; index < values.size(); ++index) {
    const double difference = decoded[index] - values[index];
    error += difference * difference;
    energy += static_cast<double>(values[index]) * values[index];
  }
  return energy > 0 ? error / energy : 0;
}

struct Choice {
  ElementType type;
  double bytes;
  double loss;
};

struct Upgrade {
  size_t tensor;
  ElementType to;
  double gain_per_byte;  // Loss reduction per byte.
};

// Appends the steps along the lower convex hull of `choices`, which are sorted by size, to
// `upgrades`. Returns the smallest choice's type.
ElementType add_upgrades(size_t tensor, std::span<const Choice> choices,
                         std::vector<Upgrade>& upgrades) {
  const Choice* const smallest = &*std::ranges::min_element(
      choices, {}, [](const Choice& choice) { return std::pair(choice.bytes, choice.loss); });
  for (const Choice* current = smallest;;) {
    const auto compute_gain_per_byte = [&](const Choice& choice) {
      return choice.bytes > current->bytes
                 ? (current->loss - choice.loss) / (choice.bytes - current->bytes)
                 : 0;
    };
    const Choice* next = &*std::ranges::max_element(choices, {}, compute_gain_per_byte);
    if (compute_gain_per_byte(*next) <= 0) return smallest->type;
    upgrades.push_back({tensor, next->type, compute_gain_per_byte(*next)});
    current = next;
  }
}

// Returns each tensor's candidate formats, with size and loss. The list is empty for a tensor that
// is not quantized.
std::vector<std::vector<Choice>> measure_choices(const ModelFile& model, ThreadPool& pool) {
  const std::span<const StoredTensor> tensors = model.get_tensors();
  const std::vector<WeightEncoder> encoders(kCandidateTypes.begin(), kCandidateTypes.end());
  std::map<std::string_view, double> count_by_role;
  for (const StoredTensor& tensor : tensors) ++count_by_role[get_role(tensor.name)];
  std::vector<std::vector<Choice>> choices(tensors.size());
  for (size_t index = 0; index < tensors.size(); ++index) {
    const StoredTensor& tensor = tensors[index];
    const Extents& shape = tensor.type.shape;
    if (!is_convertible(tensor) || !is_quantizable(tensor.name, shape)) continue;
    const std::vector<float> sample = sample_rows(tensor);
    const double weight = get_role_weight(tensor.name, !model.has_tensor("output.weight")) /
                          count_by_role[get_role(tensor.name)];
    std::array<std::optional<Choice>, kCandidateTypes.size()> candidates;
    pool.parallel_for(kCandidateTypes.size(), 1, [&](int64_t begin, int64_t end) {
      for (int64_t candidate = begin; candidate < end; ++candidate) {
        const ElementType type = kCandidateTypes[candidate];
        if (shape.back() % get_block_size(type) != 0) continue;
        candidates[candidate] = {
            type, static_cast<double>(TensorType{type, shape}.get_size_bytes()),
            weight * compute_relative_error(sample, type, encoders[candidate])};
      }
    });
    for (const std::optional<Choice>& candidate : candidates) {
      if (candidate) choices[index].push_back(*candidate);
    }
    choices[index].push_back(
        {f16, static_cast<double>(TensorType{f16, shape}.get_size_bytes()), 0});
  }
  return choices;
}

// Returns the mix whose base format covers the most values under `types`.
const Mix& find_nearest_mix(const ModelFile& model, std::span<const ElementType> types) {
  std::map<ElementType, int64_t> values;
  for (size_t index = 0; index < types.size(); ++index)
    values[types[index]] += model.get_tensors()[index].type.get_element_count();
  return *std::ranges::max_element(list_mixes(), {},
                                   [&](const Mix& mix) { return values[mix.base]; });
}

}  // namespace

ModelFile quantize_adaptively(const ModelFile& model,
                              const std::function<bool(const ModelFile&)>& fits, ThreadPool& pool,
                              const Importance& importance) {
  std::vector<ElementType> types;
  std::vector<Upgrade> upgrades;
  for (const std::vector<Choice>& choices : measure_choices(model, pool)) {
    types.push_back(choices.empty() ? f32 : add_upgrades(types.size(), choices, upgrades));
  }
  std::ranges::stable_sort(upgrades, std::greater(), &Upgrade::gain_per_byte);

  const auto build = [&](const std::vector<ElementType>& candidate_types) {
    return convert_tensors(model, candidate_types, find_nearest_mix(model, candidate_types), pool);
  };
  const auto apply_upgrades = [&](const Upgrade* end) {
    std::vector<ElementType> result = types;
    for (const Upgrade* upgrade = upgrades.data(); upgrade != end; ++upgrade)
      result[upgrade->tensor] = upgrade->to;
    return result;
  };
  if (!fits(build(types))) {
    fail(ErrorCode::invalid_argument,
         "{} does not fit even in its smallest formats, which make a file of {}", model.get_name(),
         format_bytes(compute_gguf_size(build(types))));
  }
  for (int round = 0; round < kMaxRoundCount; ++round) {
    const auto first_over_budget = std::ranges::partition_point(
        upgrades, [&](const Upgrade& last) { return fits(build(apply_upgrades(&last + 1))); });
    types = apply_upgrades(std::to_address(first_over_budget));
    if (first_over_budget == upgrades.end()) break;
    const size_t fixed_tensor = first_over_budget->tensor;
    upgrades.erase(upgrades.begin(), first_over_budget);
    std::erase_if(upgrades, [&](const Upgrade& upgrade) { return upgrade.tensor == fixed_tensor; });
  }
  return convert_tensors(model, types, find_nearest_mix(model, types), pool, importance);
}

}  // namespace temper
