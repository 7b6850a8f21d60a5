// Llama 2 and 3, and the models with the same architecture: Mistral and SmolLM.
#include "reference/models/decoder.h"

namespace temper::reference {
namespace {

int64_t get_window(const Hyperparameters& hyperparameters, int64_t layer) {
  if (!hyperparameters.is_listed_as_sliding(layer).value_or(true)) return 0;
  return hyperparameters.get_architecture() == "mistral"
             ? hyperparameters.get_nullable_window()
             : hyperparameters.get_or<int64_t>(kConvertedWindow, 0);
}

}  // namespace

Array run_llama(const ReferenceModel& model) {
  const Hyperparameters& hyperparameters = model.get_hyperparameters();
  if (hyperparameters.get_or<int64_t>({"expert_count", ""}, 0) > 0) return run_mixtral(model);
  // Conversion to GGUF reorders the rows of the query and key matrices.
  const RopePairing pairing =
      hyperparameters.is_gguf() ? RopePairing::adjacent : RopePairing::halves;
  return Decoder{hyperparameters.get_head_dim(), get_window, pairing}.run(model);
}

}  // namespace temper::reference
