#include "runtime/model/batch_inputs.h"

namespace temper {

void BatchInputs::fill(std::span<const Chunk> chunks, const ModelConfig& config,
                       const KvCache& cache) {
  tokens_.clear();
  positions_.clear();
  output_rows_.clear();
  for (const Chunk& chunk : chunks) {
    for (size_t index = 0; index < chunk.tokens.size(); ++index) {
      if (index + chunk.output_count >= chunk.tokens.size()) {
        output_rows_.push_back(static_cast<int32_t>(tokens_.size()));
      }
      tokens_.push_back(chunk.tokens[index]);
      positions_.push_back(static_cast<int32_t>(cache.get_length(chunk.sequence) + index));
    }
  }
  attention_.resize(config.attention_kinds.size());
  for (size_t kind = 0; kind < attention_.size(); ++kind) {
    fill_attention(kind, chunks, config, cache);
  }
}

void BatchInputs::fill_attention(size_t kind, std::span<const Chunk> chunks,
                                 const ModelConfig& config, const KvCache& cache) {
  const Rope& rope = config.attention_kinds[kind].rope;
  const PagePool& pool = cache.get_pool(kind);
  const size_t cos_sin_stride = 2 * rope.frequencies.size();
  auto& [cos_sin, slots, ranges] = attention_[kind];
  cos_sin.resize(tokens_.size() * cos_sin_stride);
  slots.resize(tokens_.size());
  ranges.resize(tokens_.size() * 3);

  size_t row = 0;
  for (const Chunk& chunk : chunks) {
    const auto length = static_cast<int32_t>(chunk.tokens.size());
    for (int32_t index = 0; index < length; ++index, ++row) {
      const int32_t position = positions_[row];
      rope.write_cos_sin(position,
                         std::span(cos_sin).subspan(row * cos_sin_stride, cos_sin_stride));
      slots[row] = pool.get_slot(chunk.sequence, position);
      ranges[3 * row] = static_cast<int32_t>(chunk.sequence);
      ranges[3 * row + 1] = static_cast<int32_t>(pool.get_first_attended(position));
      ranges[3 * row + 2] = config.is_encoder ? length : position + 1;
    }
  }
}

void BatchInputs::pad_to_shape(const BatchShape& shape, const ModelConfig& config) {
  const auto token_count = static_cast<size_t>(shape.token_count);
  tokens_.resize(token_count);
  positions_.resize(token_count);
  output_rows_.resize(static_cast<size_t>(shape.output_count));
  for (size_t kind = 0; kind < attention_.size(); ++kind) {
    auto& [cos_sin, slots, ranges] = attention_[kind];
    cos_sin.resize(token_count * 2 * config.attention_kinds[kind].rope.frequencies.size());
    slots.resize(token_count, -1);
    ranges.resize(token_count * 3);
  }
}

void BatchInputs::bind(const ModelGraph& graph, const KvCache& cache, Bindings& bindings) const {
  bindings.inputs.clear();
  const auto add = [&](std::optional<NodeId> node, const auto& values) {
    if (node) bindings.inputs.push_back({*node, std::as_bytes(std::span(values))});
  };
  add(graph.tokens, tokens_);
  add(graph.positions, positions_);
  add(graph.output_rows, output_rows_);
  for (size_t kind = 0; kind < attention_.size(); ++kind) {
    const AttentionInputs& nodes = graph.attention[kind];
    add(nodes.cos_sin, attention_[kind].cos_sin);
    add(nodes.slots, attention_[kind].slots);
    add(nodes.ranges, attention_[kind].ranges);
    add(nodes.tables, cache.get_pool(kind).get_tables());
  }
}

}  // namespace temper
