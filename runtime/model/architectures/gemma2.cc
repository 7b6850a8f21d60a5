// Gemma 2: alternating sliding-window and full attention, with capped attention scores and logits.
#include "runtime/model/architectures/gemma.h"

namespace temper {
namespace {

// Returns the cap under the key `name`, or 0 if config.json sets it to null.
float read_softcap(const Hyperparameters& hyperparameters, const std::string& name,
                   double fallback) {
  if (hyperparameters.is_null(name)) return 0;
  return static_cast<float>(hyperparameters.get_positive({name, name}, fallback));
}

ModelConfig read_config(const Hyperparameters& hyperparameters) {
  hyperparameters.require_flag({"", "use_bidirectional_attention"}, false,
                               "a decoder that attends in both directions");
  ModelConfig config = read_gemma_config(hyperparameters, 8192, 46);
  config.attention_kinds = {{.rope = read_rope(hyperparameters, config.head_dim)}};
  extend_context_length(config);
  add_alternating_window(config, hyperparameters, 4096);
  config.attention_softcap = read_softcap(hyperparameters, "attn_logit_softcapping", 50);
  config.logit_softcap = read_softcap(hyperparameters, "final_logit_softcapping", 30);
  return config;
}

}  // namespace

Architecture make_gemma2_architecture() {
  Architecture gemma = make_common_gemma();
  gemma.name = "gemma2";
  gemma.model_types = {"gemma2"};
  gemma.read_config = read_config;
  return gemma;
}

}  // namespace temper
