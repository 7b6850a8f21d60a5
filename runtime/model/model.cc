#include "runtime/model/model.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/base/log.h"
#include "runtime/base/mapped_file.h"
#include "runtime/model/batch_inputs.h"
#include "runtime/model/loaded_model.h"

namespace temper {
namespace {

// Loads the model, and on `out_of_memory` retries with less on the GPUs. Another process can
// take memory between planning and loading, and drivers round allocation sizes up.
LoadedModel load_with_retries(ModelSetup& setup) {
  OffloadCounts counts = get_offload_limits(setup);
  while (true) {
    const Placement placement = choose_placement(setup, counts);
    counts = count_offloaded_layers(setup.spec.config, placement);
    try {
      return {setup, placement};
    } catch (const Error& error) {
      if (error.code() != ErrorCode::out_of_memory || counts.layer_count == 0) throw;
      const bool has_experts = counts.expert_layer_count > 0;
      log(LogLevel::warning, "{}; loading again with {}{} layers on GPUs", error.what(),
          has_experts ? "the experts of " : "",
          --(has_experts ? counts.expert_layer_count : counts.layer_count));
      setup.scheduler.release_idle_memory();
    }
  }
}

}  // namespace

struct Model::State {
  State(const ModelFile& file, std::span<Device* const> devices, const ModelOptions& options)
      : setup(file, devices, options),
        loaded(load_with_retries(setup)),
        cache(setup.cache.limits, setup.spec.config.attention_kinds),
        mapped_files(file.get_mapped_files().begin(), file.get_mapped_files().end()) {}

  ModelSetup setup;
  LoadedModel loaded;
  KvCache cache;
  std::vector<SharedBytes> mapped_files;
  BatchInputs inputs;
  std::vector<float> rows;
  std::vector<Token> candidate_tokens;
  bool has_run = false;
};

Model::Model(const ModelFile& file, std::span<Device* const> devices, const ModelOptions& options)
    : state_(translate_bad_alloc([&] { return std::make_unique<State>(file, devices, options); })) {
  if (get_limits().context_length > get_config().context_length) {
    log(LogLevel::warning, "the context is {}, and the model was trained for only {} tokens",
        get_limits().context_length, get_config().context_length);
  }
  const OffloadCounts counts = count_offloaded_layers(get_config(), get_placement());
  if (counts.layer_count < state_->setup.gpu_layer_count) {
    log(LogLevel::warning, "the GPUs have memory for {} of {} layers, and the CPU runs the rest",
        counts.layer_count, get_config().layer_count);
  } else if (counts.expert_layer_count < state_->setup.gpu_expert_layer_count) {
    log(LogLevel::warning,
        "the GPUs have memory for the experts of {} of {} layers, and the CPU runs the other "
        "experts",
        counts.expert_layer_count, get_config().layer_count);
  }
}

Model::~Model() = default;

const ModelConfig& Model::get_config() const { return state_->setup.spec.config; }
const CacheLimits& Model::get_limits() const { return state_->setup.cache.limits; }
int64_t Model::get_logit_row_count() const { return state_->setup.logit_row_count; }
const Placement& Model::get_placement() const { return state_->loaded.get_placement(); }
bool Model::is_packed() const { return state_->loaded.is_packed(); }
void Model::pack_next_chunk() { state_->loaded.pack_next_chunk(); }
std::span<const Token> Model::get_candidate_tokens() const { return state_->candidate_tokens; }
KvCache& Model::get_cache() { return state_->cache; }

size_t Model::get_row_size(OutputKind output_kind) const {
  return output_kind == OutputKind::logits ? get_config().vocabulary_size
                                           : get_config().hidden_size;
}

void Model::check_tokens(std::span<const Token> tokens, size_t cached_count) const {
  if (cached_count + tokens.size() > static_cast<size_t>(get_limits().context_length)) {
    fail(ErrorCode::limit_exceeded, "the input has {} tokens, and the context holds {}",
         cached_count + tokens.size(), get_limits().context_length);
  }
  for (const Token token : tokens) {
    if (token < 0 || token >= get_config().vocabulary_size) {
      fail(ErrorCode::invalid_argument, "there is no token {}: the model has embeddings for {}",
           token, get_config().vocabulary_size);
    }
  }
}

void Model::check_output_kind(OutputKind output_kind) const {
  if (get_config().is_encoder && output_kind == OutputKind::logits) {
    fail(ErrorCode::unsupported, "a {} model makes embeddings, and predicts no tokens",
         state_->setup.spec.architecture.name);
  }
}

void Model::check_chunk(const Chunk& chunk, OutputKind output_kind) const {
  check_output_kind(output_kind);
  if (chunk.tokens.empty() || chunk.output_count > chunk.tokens.size()) {
    fail(ErrorCode::invalid_argument, "a chunk has {} tokens, and asks for {} rows",
         chunk.tokens.size(), chunk.output_count);
  }
  check_tokens(chunk.tokens, state_->cache.get_length(chunk.sequence));
}

BatchShape Model::compute_batch_shape(std::span<const Chunk> chunks, OutputKind output_kind) const {
  BatchShape shape{.output_kind = output_kind};
  std::vector<bool> is_present(get_limits().sequence_count);
  for (const Chunk& chunk : chunks) {
    check_chunk(chunk, output_kind);
    if (is_present[chunk.sequence]) {
      fail(ErrorCode::invalid_argument, "sequence {} is in the batch twice", chunk.sequence);
    }
    is_present[chunk.sequence] = true;
    shape.token_count += std::ssize(chunk.tokens);
    shape.output_count += static_cast<int64_t>(chunk.output_count);
  }
  if (shape.token_count > get_limits().batch_size ||
      (output_kind == OutputKind::logits && shape.output_count > get_logit_row_count())) {
    fail(ErrorCode::limit_exceeded,
         "a batch of {} tokens and {} rows exceeds ModelOptions::batch_size ({}) or "
         "ModelOptions::logit_row_count ({})",
         shape.token_count, shape.output_count, get_limits().batch_size, get_logit_row_count());
  }
  return shape;
}

// Returns 0 for whole rows. Counts are powers of two, so that few distinct passes are planned.
int64_t Model::choose_candidate_count(const BatchShape& shape, const ForwardOptions& options) {
  constexpr size_t kMaxCandidateCount = 256;
  // The host has the rows anyway, and a cap can make distinct logits equal.
  if (options.candidate_count == 0 || options.candidate_count > kMaxCandidateCount ||
      shape.output_kind != OutputKind::logits || shape.output_count == 0 ||
      get_placement().stages.back() == Pin::host || get_config().logit_softcap != 0) {
    return 0;
  }
  BatchShape reduced = shape;
  reduced.candidate_count = static_cast<int64_t>(std::bit_ceil(options.candidate_count));
  if (reduced.candidate_count >= get_config().vocabulary_size) return 0;
  try {
    return state_->loaded.fits_reserved_memory(reduced) ? reduced.candidate_count : 0;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::out_of_memory) throw;
    return 0;
  }
}

std::span<const float> Model::run_pass(std::span<const Chunk> chunks,
                                       const ForwardOptions& options) {
  BatchShape shape = compute_batch_shape(chunks, options.output_kind);
  shape.candidate_count = choose_candidate_count(shape, options);
  // A pass over unpacked weights packs them and discards the result, so only one pass does: the
  // first, if it has an output.
  const bool needs_packing = std::exchange(state_->has_run, true) || shape.output_count == 0;
  while (needs_packing && !is_packed() && !options.run.stop.stop_requested()) pack_next_chunk();
  KvCache& cache = state_->cache;
  // A caller that inspects the graph expects exactly its own tokens.
  Pass& pass =
      options.inspect ? state_->loaded.get_pass(shape) : state_->loaded.get_reserved_pass(shape);
  const size_t row_size =
      shape.candidate_count > 0 ? shape.candidate_count : get_row_size(shape.output_kind);
  const size_t value_count = pass.shape.output_count * row_size;
  if (state_->rows.size() < value_count) state_->rows.resize(value_count);
  std::span rows(state_->rows.data(), value_count);
  state_->candidate_tokens.resize(shape.candidate_count > 0 ? value_count : 0);

  for (const Chunk& chunk : chunks) cache.reserve_pages(chunk.sequence, chunk.tokens.size());
  try {
    state_->inputs.fill(chunks, get_config(), cache);
    state_->inputs.pad_to_shape(pass.shape, get_config());
    state_->inputs.bind(pass.graph, cache, pass.bindings);
    pass.bindings.outputs = {{pass.graph.result, std::as_writable_bytes(rows)}};
    if (pass.graph.candidate_tokens) {
      pass.bindings.outputs.push_back(
          {*pass.graph.candidate_tokens,
           std::as_writable_bytes(std::span(state_->candidate_tokens))});
    }
    if (options.inspect) options.inspect(pass.graph, pass.bindings);
    state_->setup.scheduler.run(*pass.plan, pass.bindings, options.run);
    for (const SharedBytes& file : state_->mapped_files) check_file_unchanged(file);
  } catch (...) {
    // Anything that was written lies beyond the end of its sequence.
    for (const Chunk& chunk : chunks) cache.commit(chunk.sequence, {});
    throw;
  }
  for (const Chunk& chunk : chunks) {
    cache.commit(chunk.sequence, get_config().is_encoder ? std::span<const Token>() : chunk.tokens);
  }
  if (pass.shape != shape && !pass.graph.output_rows) {
    // The padded graph yields a row for every token.
    for (size_t row = 0; row < static_cast<size_t>(shape.output_count); ++row) {
      const auto source = static_cast<size_t>(state_->inputs.get_output_rows()[row]);
      std::memmove(&rows[row * row_size], &rows[source * row_size], row_size * sizeof(float));
    }
  }
  rows = rows.first(shape.output_count * row_size);
  if (const float cap = get_config().logit_softcap;
      cap != 0 && shape.output_kind == OutputKind::logits) {
    for (float& logit : rows) logit = cap * std::tanh(logit / cap);
  }
  return rows;
}

std::span<const float> Model::forward(std::span<const Chunk> chunks,
                                      const ForwardOptions& options) {
  if (chunks.empty()) return {};
  return translate_bad_alloc([&] { return run_pass(chunks, options); });
}

void Model::forward_in_batches(const Chunk& chunk,
                               const std::function<void(std::span<const float> row)>& on_row,
                               const ForwardOptions& options) {
  check_chunk(chunk, options.output_kind);
  if (options.candidate_count != 0) {
    fail(ErrorCode::invalid_argument,
         "forward_in_batches() returns whole rows, but candidate_count is {}",
         options.candidate_count);
  }
  const size_t batch_size = get_limits().batch_size;
  const size_t max_row_count =
      options.output_kind == OutputKind::logits ? get_logit_row_count() : batch_size;
  const size_t row_size = get_row_size(options.output_kind);
  for (std::span<const Token> rest = chunk.tokens; !rest.empty();) {
    const size_t no_output_count = rest.size() - std::min(rest.size(), chunk.output_count);
    const size_t count = std::min({rest.size(), batch_size, no_output_count + max_row_count});
    const Chunk part{chunk.sequence, rest.first(count), count - std::min(count, no_output_count)};
    const std::span<const float> rows = forward({&part, 1}, options);
    for (size_t row = 0; row < part.output_count; ++row)
      on_row(rows.subspan(row * row_size, row_size));
    rest = rest.subspan(count);
  }
}

}  // namespace temper
