// The reference's forward passes, in doubles. They share no code with the runtime's models: each
// reads its hyperparameters, tensor names and RoPE conventions from the file.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "reference/models/rope.h"
#include "runtime/base/thread_pool.h"
#include "runtime/formats/model_file.h"

namespace temper::reference {

// Keeps a pass in lockstep with another implementation's, so that errors do not accumulate. Every
// span has one row per token. A hook checks the values that it receives, and overwrites the
// writable ones with the other implementation's. An exception from a hook ends the pass.
class ForwardHook {
 public:
  virtual ~ForwardHook() = default;

  // Called before on_matmul() if `matrix` is not a tensor of the file, but is derived from some.
  virtual void on_derived_matrix(const StoredTensor& matrix) = 0;
  // Fills `output` with the product of `input` and the tensor named `matrix`. For the matrices of
  // experts, a token's row has one product for each expert that it was routed to.
  virtual void on_matmul(std::string_view matrix, std::span<const double> input,
                         std::span<double> output) = 0;
  // Called whenever a layer rotates its queries or its keys.
  virtual void on_rope(const RopeSpec& /*rope*/) {}
  virtual void on_attention_inputs(std::span<double> queries, std::span<double> keys,
                                   std::span<double> values) = 0;
  virtual void on_attention_output(std::span<double> output) = 0;
  virtual void on_layer_output(std::span<double> output) = 0;
};

struct ForwardSettings {
  // The context length of the run that is reproduced, on which LongRoPE depends. 0 stands for the
  // token count, as in transformers.
  int64_t context_length = 0;
  // Called for each layer with experts, with the router's `scores` and the indices of the highest
  // of them, both with one row per token. The pass continues with what it leaves in `experts`.
  std::function<void(std::span<const double> scores, std::span<int32_t> experts)> on_routing;
  // For a decoder without a hook: only this many trailing tokens get logits.
  std::optional<int64_t> output_count;
};

// Returns one row per entry of `tokens`, starting at position 0: a decoder's logits, or an
// encoder's last hidden states. Throws `invalid_model` or `unsupported`, naming the key or tensor.
// `pool` does not change the result.
std::vector<double> run_forward_pass(const ModelFile& file, std::span<const int32_t> tokens,
                                     ForwardHook* hook = nullptr, ThreadPool* pool = nullptr,
                                     const ForwardSettings& settings = {});

}  // namespace temper::reference
