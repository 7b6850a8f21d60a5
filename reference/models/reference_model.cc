#include "reference/models/reference_model.h"

#include <algorithm>
#include <cmath>
#include <complex>
#include <map>

#include "reference/models/stored_tensors.h"
#include "runtime/base/error.h"

namespace temper::reference {
namespace {

std::span<double> get_writable_values(Array& array) {
  return {array.data(), static_cast<size_t>(array.size())};
}

Array decode_vector(const StoredTensor& tensor) {
  return to_array({tensor.type, tensor.read().span}, 0, 1, tensor.type.get_element_count());
}

void check_row_divisible(const Array& x, int64_t width, std::string_view part) {
  if (width > 0 && x.cols() % width == 0) return;
  fail(ErrorCode::invalid_model, "{} has {} values, which do not divide a row of {}", part, width,
       x.cols());
}

void check_matrix_shape(const StoredTensor& matrix, size_t rank, const Array& x) {
  if (matrix.type.get_rank() == rank && matrix.type.shape.back() == x.cols()) return;
  fail(ErrorCode::invalid_model, "tensor '{}' has the shape {}; expected rank {} and {} columns",
       matrix.name, to_string(matrix.type.shape), rank, x.cols());
}

// Multiplies `x` by the `row_count` rows of `matrix` from `first_row`.
Array multiply_rows(const Array& x, const TensorRef& matrix, Index first_row, Index row_count,
                    ThreadPool* pool) {
  Array product(x.rows(), row_count);
  for_each_chunk(pool, row_count, kChunkRowCount, [&](Index first, Index count) {
    product.middleCols(first, count) =
        multiply_transposed(x, to_array(matrix, (first_row + first) * x.cols(), count, x.cols()));
  });
  return product;
}

// Returns the prefix that a Hugging Face task head, such as a causal LM, adds to the tensor names.
std::string find_task_prefix(const ModelFile& file) {
  for (const StoredTensor& tensor : file.get_tensors()) {
    for (const std::string_view name :
         {"embed_tokens.weight", "embeddings.word_embeddings.weight"}) {
      if (tensor.name.ends_with(name))
        return tensor.name.substr(0, tensor.name.size() - name.size());
    }
  }
  return "";
}

}  // namespace

ReferenceModel::ReferenceModel(const ModelFile& file, std::span<const int32_t> tokens,
                               ForwardHook* hook, ThreadPool* pool, const ForwardSettings& settings)
    : file_(file),
      hyperparameters_(file),
      tokens_(tokens),
      hook_(hook),
      pool_(pool),
      settings_(settings),
      prefix_(find_task_prefix(file)) {}

int64_t ReferenceModel::get_context_length() const {
  return settings_.context_length > 0 ? settings_.context_length : std::ssize(tokens_);
}

ReferenceModel ReferenceModel::get_layer(int64_t index, const FormatNames& list) const {
  ReferenceModel layer = *this;
  layer.prefix_ += fmt::format("{}.{}.", hyperparameters_.select_name(list), index);
  layer.is_last_layer_ = index + 1 == hyperparameters_.get_or<int64_t>(kLayerCount, 0);
  return layer;
}

Index ReferenceModel::get_output_count() const {
  return std::min<Index>(settings_.output_count.value_or(std::ssize(tokens_)), std::ssize(tokens_));
}

std::string ReferenceModel::get_tensor_name(const FormatNames& name,
                                            std::string_view suffix) const {
  const std::string stem = fmt::format("{}{}.", prefix_, hyperparameters_.select_name(name));
  // The original BERT checkpoints name a norm's tensors gamma and beta.
  std::string legacy_name = stem + (suffix == "weight" ? "gamma" : "beta");
  return file_.find_tensor(legacy_name) != nullptr ? legacy_name : stem + std::string(suffix);
}

bool ReferenceModel::has_matrix(const FormatNames& name) const {
  return file_.has_tensor(get_tensor_name(name, "weight"));
}

Array ReferenceModel::gather_rows(const FormatNames& table, std::span<const int32_t> rows) const {
  const StoredTensor& stored = file_.get_tensor(get_tensor_name(table, "weight"));
  for (const int32_t row : rows) {
    if (row >= 0 && row < get_row_count(stored.type)) continue;
    fail(ErrorCode::invalid_argument, "'{}' has {} rows, and no row {}", stored.name,
         get_row_count(stored.type), row);
  }
  return decode_rows({stored.type, stored.read().span},
                     std::vector<int64_t>(rows.begin(), rows.end()));
}

bool ReferenceModel::call_matmul_hook(const Array& x, const StoredTensor& matrix,
                                      Array& product) const {
  if (hook_ == nullptr) return false;
  if (!file_.has_tensor(matrix.name)) hook_->on_derived_matrix(matrix);
  hook_->on_matmul(matrix.name, get_values(x), get_writable_values(product));
  return true;
}

Array ReferenceModel::multiply(const Array& x, const StoredTensor& matrix) const {
  check_matrix_shape(matrix, 2, x);
  Array product(x.rows(), matrix.type.shape[0]);
  if (call_matmul_hook(x, matrix, product)) return product;
  return multiply_rows(x, {matrix.type, matrix.read().span}, 0, product.cols(), pool_);
}

Array ReferenceModel::multiply_by_experts(const Array& x, const StoredTensor& matrices,
                                          std::span<const int32_t> experts) const {
  check_matrix_shape(matrices, 3, x);
  const Extents& shape = matrices.type.shape;
  Array product(std::ssize(experts), shape[1]);
  if (call_matmul_hook(x, matrices, product)) return product;
  std::map<int64_t, std::vector<Index>> rows_by_expert;
  for (Index row = 0; row < product.rows(); ++row) rows_by_expert[experts[row]].push_back(row);
  const SharedBytes bytes = matrices.read();
  for (const auto& [expert, rows] : rows_by_expert) {
    if (expert < 0 || expert >= shape[0]) {
      fail(ErrorCode::invalid_model, "'{}' has no expert {}", matrices.name, expert);
    }
    Array inputs(std::ssize(rows), x.cols());
    for (Index index = 0; index < inputs.rows(); ++index) {
      inputs.row(index) = x.row(rows[index] / (product.rows() / x.rows()));
    }
    const Array outputs =
        multiply_rows(inputs, {matrices.type, bytes.span}, expert * shape[1], shape[1], pool_);
    for (Index index = 0; index < inputs.rows(); ++index)
      product.row(rows[index]) = outputs.row(index);
  }
  return product;
}

Array ReferenceModel::add_bias(Array x, const FormatNames& name) const {
  const std::string bias = get_tensor_name(name, "bias");
  if (file_.find_tensor(bias) != nullptr)
    x.rowwise() += decode_vector(file_.get_tensor(bias, {x.cols()})).row(0);
  return x;
}

Array ReferenceModel::linear(const Array& x, const FormatNames& matrix) const {
  return add_bias(multiply(x, file_.get_tensor(get_tensor_name(matrix, "weight"))), matrix);
}

std::array<Array, 3> ReferenceModel::project_heads(const Array& x, int64_t head_dim,
                                                   const FormatNames& fused) const {
  std::array<Array, 3> heads;
  if (!has_matrix(fused)) {
    for (size_t part = 0; const FormatNames& matrix : {kQuery, kKey, kValue}) {
      heads[part++] = linear(x, matrix);
    }
    return heads;
  }
  const StoredTensor& matrix = file_.get_tensor(get_tensor_name(fused, "weight"));
  const int64_t row_count = get_row_count(matrix.type);
  const auto head_count = hyperparameters_.find<int64_t>(kHeadCount);
  const int64_t query_size = head_count ? *head_count * head_dim : row_count / 3;
  const int64_t kv_size = (row_count - query_size) / 2;
  const StoredTensor* bias = file_.find_tensor(get_tensor_name(fused, "bias"));
  for (int64_t first = 0; Array & part : heads) {
    const int64_t count = first == 0 ? query_size : kv_size;
    part = multiply(x, select_entries(matrix, 0, first, count));
    if (bias != nullptr)
      part.rowwise() += decode_vector(select_entries(*bias, 0, first, count)).row(0);
    first += count;
  }
  return heads;
}

Array ReferenceModel::apply_gated_ffn(const Array& x, Array (*activation)(const Array&)) const {
  const Array gate = activation(linear(x, {"ffn_gate", "mlp.gate_proj"}));
  return linear(gate * linear(x, {"ffn_up", "mlp.up_proj"}), {"ffn_down", "mlp.down_proj"});
}

Array ReferenceModel::compute_logits(const Array& x) const {
  const std::span<const StoredTensor> tensors = file_.get_tensors();
  const auto output = std::ranges::find_if(tensors, [](const StoredTensor& tensor) {
    return tensor.name == "output.weight" || tensor.name.ends_with("lm_head.weight");
  });
  // A stored output matrix takes precedence over tie_word_embeddings.
  const bool is_tied = output == tensors.end();
  return multiply(x.bottomRows(get_output_count()),
                  is_tied ? file_.get_tensor(get_tensor_name(kEmbedding, "weight")) : *output);
}

Array ReferenceModel::rms_norm(const Array& x, const FormatNames& norm_weight, double epsilon,
                               double norm_weight_offset) const {
  const Array norm_weights =
      decode_vector(file_.get_tensor(get_tensor_name(norm_weight, "weight"))) + norm_weight_offset;
  check_row_divisible(x, norm_weights.size(), get_tensor_name(norm_weight, "weight"));
  Array result = x;
  Eigen::Map<Array> parts(result.data(), result.size() / norm_weights.size(), norm_weights.size());
  for (auto part : parts.rowwise())
    part = part / std::sqrt(part.square().mean() + epsilon) * norm_weights;
  return result;
}

Array ReferenceModel::layer_norm(const Array& x, const FormatNames& norm_weight,
                                 double epsilon) const {
  return add_bias(rms_norm(x.colwise() - x.rowwise().mean(), norm_weight, epsilon), norm_weight);
}

Array ReferenceModel::attend(Array queries, Array keys, Array values,
                             const Attention& attention) const {
  const Index head_dim = attention.head_dim;
  check_row_divisible(keys, head_dim, "a head");
  check_row_divisible(queries, keys.cols(), "a row of keys");
  check_row_divisible(values, keys.cols(), "a row of keys");
  if (hook_ != nullptr) {
    hook_->on_attention_inputs(get_writable_values(queries), get_writable_values(keys),
                               get_writable_values(values));
  }

  const Index token_count = queries.rows();
  const Index group_size = queries.cols() / keys.cols();
  const auto get_range = [&](Index token) {
    const Index end = attention.is_causal ? token + 1 : token_count;
    return std::pair(attention.window > 0 ? std::max<Index>(end - attention.window, 0) : 0, end);
  };
  Array output = Array::Zero(token_count, queries.cols());
  // Attends for `count` tokens from `first_token`, over the positions that any of them reads.
  const auto attend_tokens = [&](Index head, Index first_token, Index count) {
    const Index kv_offset = head / group_size * head_dim;
    const Index first = get_range(first_token).first;
    const Index length = get_range(first_token + count - 1).second - first;
    const Array scores = apply_softcap(
        multiply_transposed(queries.block(first_token, head * head_dim, count, head_dim),
                            keys.block(first, kv_offset, length, head_dim)) *
            attention.scale,
        attention.softcap);
    const double sink = attention.sinks.empty() ? -HUGE_VAL : attention.sinks.at(head);
    Array weights = Array::Zero(count, length);
    for (Index row = 0; row < count; ++row) {
      const auto [start, end] = get_range(first_token + row);
      const Array visible_scores = scores.block(row, start - first, 1, end - start);
      const double max_score = std::max(visible_scores.maxCoeff(), sink);
      const Array terms = compute_exp(visible_scores - max_score);
      weights.block(row, start - first, 1, end - start) =
          terms / (terms.sum() + std::exp(sink - max_score));
    }
    output.block(first_token, head * head_dim, count, head_dim) =
        multiply_transposed(weights, values.block(first, kv_offset, length, head_dim).transpose());
  };
  // Nothing reads the last layer's results for the tokens without an output.
  const Index first_token = is_last_layer_ ? token_count - get_output_count() : 0;
  for_each_chunk(pool_, queries.cols() / head_dim, 1, [&](Index head, Index /*count*/) {
    for (Index token = first_token; token < token_count; token += kChunkRowCount) {
      attend_tokens(head, token, std::min(kChunkRowCount, token_count - token));
    }
  });
  if (hook_ != nullptr) hook_->on_attention_output(get_writable_values(output));
  return output;
}

void ReferenceModel::report_routing(const Array& scores, std::span<int32_t> experts) const {
  if (settings_.on_routing) settings_.on_routing(get_values(scores), experts);
}

Array ReferenceModel::end_layer(Array x) const {
  if (hook_ != nullptr) hook_->on_layer_output(get_writable_values(x));
  return x;
}

Array apply_softcap(Array x, double cap) {
  if (cap == 0) return x;
  return x.unaryExpr([cap](double value) { return cap * std::tanh(value / cap); });
}

Array ReferenceModel::apply_rope(Array x, int64_t head_dim, const RopeSpec& rope) const {
  if (hook_ != nullptr) hook_->on_rope(rope);
  check_row_divisible(x, head_dim, "a head");
  const Index pair_count = std::ssize(rope.frequencies);
  const bool is_adjacent = rope.pairing == RopePairing::adjacent;
  for (Index position = 0; position < x.rows(); ++position) {
    for (Index pair = 0; pair < pair_count; ++pair) {
      const std::complex<double> cos_sin = rope.compute_rotation(position, pair);
      for (Index head = 0; head < x.cols(); head += head_dim) {
        double& real = x(position, head + (is_adjacent ? 2 * pair : pair));
        double& imaginary = x(position, head + (is_adjacent ? 2 * pair + 1 : pair + pair_count));
        const std::complex<double> rotated = std::complex(real, imaginary) * cos_sin;
        real = rotated.real();
        imaginary = rotated.imag();
      }
    }
  }
  return x;
}

}  // namespace temper::reference
