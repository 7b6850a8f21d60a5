// The values of a model graph's inputs for one batch. The buffers are reused across passes.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/model/model.h"

namespace temper {

class BatchInputs {
 public:
  // Computes the inputs for `chunks`, whose pages `cache` has reserved but not yet committed.
  void fill(std::span<const Chunk> chunks, const ModelConfig& config, const KvCache& cache);

  // Extends the inputs to `shape` with tokens that write no cache slot and attend to nothing.
  void pad_to_shape(const BatchShape& shape, const ModelConfig& config);

  // Returns the index of the token that yields each output row, in ascending order before padding.
  std::span<const int32_t> get_output_rows() const { return output_rows_; }

  // Sets the inputs of `bindings` for `graph`. They stay valid until this object or `cache`
  // changes.
  void bind(const ModelGraph& graph, const KvCache& cache, Bindings& bindings) const;

 private:
  struct Attention {
    std::vector<float> cos_sin;
    std::vector<int32_t> slots;
    std::vector<int32_t> ranges;
  };

  void fill_attention(size_t kind, std::span<const Chunk> chunks, const ModelConfig& config,
                      const KvCache& cache);

  std::vector<Token> tokens_;
  std::vector<int32_t> positions_;
  std::vector<int32_t> output_rows_;
  std::vector<Attention> attention_;
};

}  // namespace temper
