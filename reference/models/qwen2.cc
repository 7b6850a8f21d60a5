// Qwen2 and Qwen2.5. Queries, keys and values have biases, and RoPE pairs halves in both formats.
#include "reference/models/decoder.h"

namespace temper::reference {

// Published models specify a window but disable it.
int64_t get_qwen2_window(const Hyperparameters& hyperparameters, int64_t layer) {
  const bool is_sliding = hyperparameters.is_listed_as_sliding(layer).value_or(
      layer >= hyperparameters.get_or<int64_t>({"", "max_window_layers"}, 28));
  if (!is_sliding) return 0;
  return hyperparameters.get_or<bool>({"", "use_sliding_window"}, false)
             ? hyperparameters.get_nullable_window()
             : hyperparameters.get_or<int64_t>(kConvertedWindow, 0);
}

Array run_qwen2(const ReferenceModel& model) {
  return Decoder{model.get_hyperparameters().get_head_dim(), get_qwen2_window}.run(model);
}

}  // namespace temper::reference
