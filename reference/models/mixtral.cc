// Mixtral: Llama's attention with a mixture of experts. GGUF names it "llama".
#include "reference/models/decoder.h"
#include "reference/models/experts.h"

namespace temper::reference {

Array run_mixtral(const ReferenceModel& model) {
  const Hyperparameters& hyperparameters = model.get_hyperparameters();
  const bool is_gguf = hyperparameters.is_gguf();
  const auto apply_experts = [](const ReferenceModel& layer, const Array& x) {
    const bool is_renamed = layer.has_matrix({"", "mlp.gate"});
    return Experts{{"ffn_gate_inp", is_renamed ? "mlp.gate" : "block_sparse_moe.gate"}, 2}.run(
        layer, x);
  };
  return Decoder{.head_dim = hyperparameters.get_head_dim(),
                 .get_window = get_uniform_window,
                 .pairing = is_gguf ? RopePairing::adjacent : RopePairing::halves,
                 .default_epsilon = 1e-5,
                 .default_rope_base = is_gguf ? 1e4 : 1e6,
                 .feed_forward = apply_experts}
      .run(model);
}

}  // namespace temper::reference
