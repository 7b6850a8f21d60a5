#include "reference/models/experts.h"

#include <algorithm>
#include <numeric>

#include "reference/models/stored_tensors.h"
#include "runtime/base/error.h"

namespace temper::reference {
namespace {

struct Projection {
  const char* name;
  const char* mixtral_name;
  std::optional<int64_t> fused_index;  // Its position in a tensor of both the gate and up matrices.
};

constexpr Projection kGate{"gate", "w1", 0};
constexpr Projection kUp{"up", "w3", 1};
constexpr Projection kDown{"down", "w2", std::nullopt};

// Returns the half of `fused` that belongs to `projection`. gpt-oss interleaves the two.
StoredTensor select_half(const ReferenceModel& layer, const StoredTensor& fused,
                         const Projection& projection) {
  if (!projection.fused_index) return fused;
  const int64_t count = fused.type.get_rank() < 2 ? 0 : fused.type.shape[1] / 2;
  return layer.get_hyperparameters().get_architecture().starts_with("gpt")
             ? select_entries(fused, 1, *projection.fused_index, count, 2)
             : select_entries(fused, 1, *projection.fused_index * count, count);
}

// Returns the name of the tensor that has the `suffix` of `projection` together with any other.
std::string get_fused_name(const ReferenceModel& layer, const Projection& projection,
                           std::string_view suffix) {
  const char* name = projection.fused_index ? "gate_up" : "down";
  return layer.get_prefix() +
         (layer.get_hyperparameters().is_gguf()
              ? fmt::format("ffn_{}_exps.{}", name, suffix)
              : fmt::format("mlp.experts.{}_proj{}", name, suffix == "bias" ? "_bias" : ""));
}

const StoredTensor* find_separate_tensor(const ReferenceModel& layer, const Projection& projection,
                                         std::string_view suffix) {
  return layer.get_file().find_tensor(
      layer.get_tensor_name({fmt::format("ffn_{}_exps", projection.name),
                             fmt::format("mlp.experts.{}_proj", projection.name)},
                            suffix));
}

// Returns [experts, rows, columns].
StoredTensor load_matrices(const ReferenceModel& layer, const Projection& projection,
                           int64_t expert_count) {
  if (const StoredTensor* tensor = find_separate_tensor(layer, projection, "weight"))
    return *tensor;
  const ModelFile& file = layer.get_file();
  const std::pair<std::string, std::string> per_expert_names[] = {
      {fmt::format("ffn_{}.", projection.name), ".weight"},
      {"mlp.experts.", fmt::format(".{}_proj.weight", projection.name)},
      {"block_sparse_moe.experts.", fmt::format(".{}.weight", projection.mixtral_name)}};
  for (const auto& [list, suffix] : per_expert_names) {
    const std::string prefix = layer.get_prefix() + list;
    if (file.has_tensor(fmt::format("{}0{}", prefix, suffix))) {
      return stack_matrices(file, prefix, suffix, expert_count);
    }
  }
  const std::string name = get_fused_name(layer, projection, "weight");
  if (file.has_tensor(name + "_blocks")) {
    return select_half(layer, assemble_mxfp4(file, name), projection);
  }
  const StoredTensor& fused = file.get_tensor(name);
  const bool is_transposed = layer.get_hyperparameters().get_architecture() == "gpt_oss";
  return select_half(layer, is_transposed ? transpose_matrices(fused) : fused, projection);
}

// Returns [experts, rows], if the experts have biases.
std::optional<StoredTensor> load_biases(const ReferenceModel& layer, const Projection& projection) {
  if (const StoredTensor* tensor = find_separate_tensor(layer, projection, "bias")) return *tensor;
  const StoredTensor* fused =
      layer.get_file().find_tensor(get_fused_name(layer, projection, "bias"));
  if (fused == nullptr) return std::nullopt;
  return select_half(layer, *fused, projection);
}

// Returns the indices of the `count` highest scores of each row, the lower index first on a tie.
std::vector<int32_t> select_experts(const Array& scores, int64_t count) {
  if (count < 1 || count > scores.cols()) {
    fail(ErrorCode::invalid_model, "a token uses {} of {} experts", count, scores.cols());
  }
  std::vector<int32_t> selected;
  std::vector<int32_t> order(scores.cols());
  for (const auto row : scores.rowwise()) {
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](int32_t expert) { return row(expert); });
    selected.insert(selected.end(), order.begin(), order.begin() + count);
  }
  return selected;
}

}  // namespace

Array Experts::run(const ReferenceModel& layer, const Array& x) const {
  const Array scores = layer.linear(x, router);
  const auto used_count = layer.get_hyperparameters().get_or<int64_t>(
      {"expert_used_count", "num_experts_per_tok"}, default_used_count);
  std::vector<int32_t> selected = select_experts(scores, used_count);
  layer.report_routing(scores, selected);

  const auto project = [&](const Array& input, const Projection& projection) {
    Array product =
        layer.multiply_by_experts(input, load_matrices(layer, projection, scores.cols()), selected);
    if (const std::optional<StoredTensor> biases = load_biases(layer, projection)) {
      if (biases->type.shape != Extents{scores.cols(), product.cols()}) {
        fail(ErrorCode::invalid_model, "tensor '{}' does not match its matrices", biases->name);
      }
      product += decode_rows({biases->type, biases->read().span},
                             std::vector<int64_t>(selected.begin(), selected.end()));
    }
    return product;
  };
  const Array gate = project(x, kGate);
  const Array up = project(x, kUp);
  const Array outputs = project(activate ? activate(gate, up) : Array(silu(gate) * up), kDown);

  Array result = Array::Zero(x.rows(), outputs.cols());
  for (Index token = 0; token < x.rows(); ++token) {
    const Array terms = compute_exp(scores.row(token) - scores.row(token).maxCoeff());
    double selected_sum = 0;
    for (Index row = token * used_count; row < (token + 1) * used_count; ++row) {
      result.row(token) += terms(selected[row]) * outputs.row(row);
      selected_sum += terms(selected[row]);
    }
    result.row(token) /= normalizes_weights ? selected_sum : terms.sum();
  }
  return result;
}

}  // namespace temper::reference
