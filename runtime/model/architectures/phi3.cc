// Phi-3, Phi-3.5 and Phi-4: the common decoder, stored with fused matrices, and with LongRoPE over
// all or part of each head.
#include "runtime/model/architectures/decoder.h"

namespace temper {
namespace {

ModelConfig read_config(const Hyperparameters& hyperparameters) {
  ModelConfig config = read_decoder_config(hyperparameters, {}, 1e-5, {.is_phi3 = true});
  // llama.cpp ignores the attention.sliding_window of this architecture.
  if (hyperparameters.has_key(kSlidingWindowKey)) add_uniform_window(config, hyperparameters);
  return config;
}

}  // namespace

Architecture make_phi3_architecture() {
  Architecture phi = make_common_decoder();
  phi.name = "phi3";
  phi.model_types = {"phi3"};
  phi.read_config = read_config;
  for (TensorRole& role : phi.layer_tensors) role.bias = Presence::absent;
  phi.fused_tensors = {{"attn_qkv", "self_attn.qkv_proj", {"attn_q", "attn_k", "attn_v"}},
                       {"ffn_up", "mlp.gate_up_proj", {"ffn_gate", "ffn_up"}}};
  return phi;
}

}  // namespace temper
