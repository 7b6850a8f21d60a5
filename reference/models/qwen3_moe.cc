// Qwen3-MoE: Qwen3's attention with a mixture of experts. A sliding window applies to every layer.
#include "reference/models/decoder.h"
#include "reference/models/experts.h"

namespace temper::reference {
namespace {

int64_t get_window(const Hyperparameters& hyperparameters, int64_t /*layer*/) {
  return hyperparameters.get_or<bool>({"", "use_sliding_window"}, false)
             ? hyperparameters.get_nullable_window()
             : hyperparameters.get_or<int64_t>(kConvertedWindow, 0);
}

Array apply_experts(const ReferenceModel& layer, const Array& x) {
  const Hyperparameters& hyperparameters = layer.get_hyperparameters();
  const bool normalizes_weights = hyperparameters.get_or<bool>(
      {"temper.expert_weights_norm", "norm_topk_prob"}, hyperparameters.is_gguf());
  return Experts{{"ffn_gate_inp", "mlp.gate"}, 8, normalizes_weights}.run(layer, x);
}

}  // namespace

Array run_qwen3_moe(const ReferenceModel& model) {
  return Decoder{.head_dim = model.get_hyperparameters().get_head_dim(),
                 .get_window = get_window,
                 .has_qk_norm = true,
                 .feed_forward = apply_experts}
      .run(model);
}

}  // namespace temper::reference
