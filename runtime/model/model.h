// A model loaded onto devices, with its KV cache: tokens in, logits out.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "runtime/formats/model_file.h"
#include "runtime/model/kv_cache/kv_cache.h"
#include "runtime/model/placement.h"
#include "runtime/schedule/run.h"

namespace temper {

// Tokens that continue one sequence.
struct Chunk {
  size_t sequence = 0;
  std::span<const Token> tokens;
  size_t output_count = 1;  // How many trailing tokens produce an output row.
};

struct ForwardOptions {
  OutputKind output_kind = OutputKind::logits;
  RunOptions run;
  // Called just before each pass. Both arguments stay valid until the pass ends, for use by
  // `run.trace`.
  std::function<void(const ModelGraph&, const Bindings&)> inspect;
  // If positive, the caller of forward() needs only this many of the largest logits of each row.
  // See Model::get_candidate_tokens().
  size_t candidate_count = 0;
};

// Not thread-safe.
class Model {
 public:
  // `devices` are ordered as for Scheduler and must outlive the model; `file` need not. Allocates
  // device memory for the largest batches that `options` allows.
  Model(const ModelFile& file, std::span<Device* const> devices, const ModelOptions& options = {});
  ~Model();

  const ModelConfig& get_config() const;
  // The effective options, after defaults and adjustments.
  const CacheLimits& get_limits() const;
  int64_t get_logit_row_count() const;
  const Placement& get_placement() const;

  // With ModelOptions::lazy_packing, the second pass first packs all remaining weights. A caller
  // that is idle, or must stay responsive, can call pack_next_chunk() before that.
  bool is_packed() const;
  void pack_next_chunk();

  KvCache& get_cache();
  size_t get_row_size(OutputKind output_kind) const;

  // Throws as forward() would if a token is outside the vocabulary, or if `cached_count` plus
  // `tokens` exceeds the context length.
  void check_tokens(std::span<const Token> tokens, size_t cached_count = 0) const;
  // Throws `unsupported` if `output_kind` is logits and the model is an encoder.
  void check_output_kind(OutputKind output_kind) const;

  // Runs one pass over `chunks`, which must have distinct sequences. Returns their output rows in
  // order, valid until the next pass. If it throws, every sequence is unchanged. For an encoder, a
  // chunk is a complete text and is not cached.
  std::span<const float> forward(std::span<const Chunk> chunks, const ForwardOptions& options = {});

  // A GPU may answer ForwardOptions::candidate_count with rows of only the largest logits, at least
  // that many, largest first. This returns the token of each such logit of the last pass, and is
  // empty if that pass returned whole rows.
  std::span<const Token> get_candidate_tokens() const;

  // Runs a `chunk` of any length, in as many passes as the limits require. Calls `on_row` for each
  // output row, in order.
  void forward_in_batches(const Chunk& chunk,
                          const std::function<void(std::span<const float> row)>& on_row,
                          const ForwardOptions& options = {});

 private:
  void check_chunk(const Chunk& chunk, OutputKind output_kind) const;
  BatchShape compute_batch_shape(std::span<const Chunk> chunks, OutputKind output_kind) const;
  int64_t choose_candidate_count(const BatchShape& shape, const ForwardOptions& options);
  std::span<const float> run_pass(std::span<const Chunk> chunks, const ForwardOptions& options);

  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace temper
