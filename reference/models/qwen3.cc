// Qwen3: Qwen2 with norms on the query and key heads, and an explicit head_dim.
#include "reference/models/decoder.h"

namespace temper::reference {

Array run_qwen3(const ReferenceModel& model) {
  const Hyperparameters& hyperparameters = model.get_hyperparameters();
  const int64_t head_dim = hyperparameters.is_gguf()
                               ? hyperparameters.get_head_dim()
                               : hyperparameters.get_or<int64_t>(kHeadDim, 128);
  return Decoder{.head_dim = head_dim, .get_window = get_qwen2_window, .has_qk_norm = true}.run(
      model);
}

}  // namespace temper::reference
