// Gemma 2: a sliding window in every other layer, and capped attention scores and logits.
#include "reference/models/gemma.h"

namespace temper::reference {

Array run_gemma2(const ReferenceModel& model) {
  const Hyperparameters& hyperparameters = model.get_hyperparameters();
  const auto read_softcap = [&](std::string_view name, double fallback) {
    return hyperparameters.get_or<double>({name, name},
                                          hyperparameters.is_null(name) ? 0 : fallback);
  };
  const RopeSpec rope = read_rope(model.get_file(), Gemma::get_head_dim(hyperparameters), 1e4);
  return Gemma{.global_rope = rope,
               .local_rope = rope,
               .window = hyperparameters.get_or<int64_t>(kWindow, 4096),
               .default_period = 2,
               .layer_count_27b = 46,
               .attention_softcap = read_softcap("attn_logit_softcapping", 50),
               .logit_softcap = read_softcap("final_logit_softcapping", 30)}
      .run(model);
}

}  // namespace temper::reference
