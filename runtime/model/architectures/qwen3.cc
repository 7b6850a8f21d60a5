// Qwen3: Qwen2's settings, with norms of the query and key heads instead of its biases.
#include "runtime/model/architectures/decoder.h"

namespace temper {

Architecture make_qwen3_architecture() {
  Architecture qwen = make_common_decoder();
  qwen.name = "qwen3";
  qwen.model_types = {"qwen3"};
  qwen.read_config = [](const Hyperparameters& hyperparameters) {
    return read_qwen_config(hyperparameters, hyperparameters.is_gguf()
                                                 ? SizeDefaults{}
                                                 : SizeDefaults{.head_dim = 128});
  };
  add_head_norms(qwen);
  return qwen;
}

}  // namespace temper
