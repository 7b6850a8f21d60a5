// Mixtral: Mistral with a mixture of experts. In GGUF it is a "llama" with an expert count.
#include <fmt/core.h>

#include "runtime/model/architectures/decoder.h"
#include "runtime/model/architectures/experts.h"
#include "runtime/model/unbound_tensors.h"

namespace temper {
namespace {

ModelConfig read_config(const Hyperparameters& hyperparameters) {
  const bool is_gguf = hyperparameters.is_gguf();
  SizeDefaults defaults{.has_experts = true};
  if (!is_gguf) defaults.kv_head_count = 8;
  ModelConfig config =
      read_decoder_config(hyperparameters, defaults, 1e-5, {.default_base = is_gguf ? 1e4 : 1e6});
  config.experts = read_expert_counts(hyperparameters, 8, 2);
  // Conversion to GGUF reorders the rows of the query and key matrices.
  if (is_gguf) config.attention_kinds.front().rope.pairing = RopePairing::adjacent;
  hyperparameters.require_flag({"", "attention_bias"}, false, "biases in Mixtral");
  if (hyperparameters.has_key(kSlidingWindowKey)) add_uniform_window(config, hyperparameters);
  return config;
}

void rewrite_layer_tensors(UnboundTensors& tensors, const ModelConfig& config) {
  struct Matrix {
    const char* name;
    const char* original_name;  // In the published checkpoints.
  };
  for (const Matrix& matrix : {Matrix{"gate", "w1"}, {"up", "w3"}, {"down", "w2"}}) {
    if (tensors.is_gguf()) {  // Files from before April 2024 have a tensor for each expert.
      tensors.stack(fmt::format("ffn_{}.*.weight", matrix.name), config.experts.count,
                    fmt::format("ffn_{}_exps.weight", matrix.name));
    } else {
      tensors.stack(fmt::format("block_sparse_moe.experts.*.{}.weight", matrix.original_name),
                    config.experts.count, fmt::format("mlp.experts.{}_proj.weight", matrix.name));
    }
  }
  tensors.rename("mlp.gate.weight", "block_sparse_moe.gate.weight");
  stack_experts(tensors, config);
}

}  // namespace

Architecture make_mixtral_architecture() {
  Architecture mixtral = make_common_decoder();
  mixtral.name = "llama";
  mixtral.model_types = {"mixtral"};
  mixtral.required_gguf_key = "llama.expert_count";
  mixtral.read_config = read_config;
  mixtral.rewrite_layer_tensors = rewrite_layer_tensors;
  add_expert_roles(mixtral, "block_sparse_moe.gate");
  return mixtral;
}

}  // namespace temper
