// Gemma 3's text model. Most layers use a sliding window, and an unscaled RoPE with a separate
// base.
#include "reference/models/gemma.h"

namespace temper::reference {
namespace {

// Ollama's own GGUF files have the vision tower, other keys for the RoPE bases, or no epsilon.
bool is_from_ollama(const ReferenceModel& model) {
  const Hyperparameters& hyperparameters = model.get_hyperparameters();
  if (!hyperparameters.is_gguf()) return false;
  for (const StoredTensor& tensor : model.get_file().get_tensors()) {
    if (tensor.name.starts_with("v.") || tensor.name.starts_with("mm.")) return true;
  }
  return hyperparameters.find<double>({"rope.global.freq_base", ""}) ||
         hyperparameters.find<double>({"rope.local.freq_base", ""}) ||
         !hyperparameters.find<double>(kRmsEpsilon);
}

RopeSpec read_global_rope(const ReferenceModel& model, int64_t head_dim) {
  const Hyperparameters& hyperparameters = model.get_hyperparameters();
  const bool has_llama_cpp_defaults = hyperparameters.is_gguf() && !is_from_ollama(model);
  const auto base = hyperparameters.get_or<double>({"rope.global.freq_base", ""},
                                                   has_llama_cpp_defaults ? 1e4 : 1e6);
  RopeSpec rope = read_rope(model.get_file(), head_dim, base, "full_attention");
  // Ollama's files omit the scaling of the larger models.
  const bool has_scaling =
      hyperparameters.get_or<std::string>({"rope.scaling.type", ""}, "linear") != "linear" ||
      hyperparameters.find<double>({"rope.scaling.factor", ""});
  if (is_from_ollama(model) && !has_scaling &&
      hyperparameters.get<int64_t>(kContextLength) >= 131072) {
    rope.scale_linearly(8);
  }
  return rope;
}

RopeSpec read_local_rope(const ReferenceModel& model, int64_t head_dim, int64_t rotary_dim) {
  const Hyperparameters& hyperparameters = model.get_hyperparameters();
  if (!hyperparameters.is_gguf()) {
    return read_rope(model.get_file(), head_dim, 1e4, "sliding_attention");
  }
  const auto fallback_base = hyperparameters.get_or<double>({"rope.local.freq_base", ""}, 1e4);
  RopeSpec rope = make_unscaled_rope(
      hyperparameters.get_or<int64_t>({"rope.dimension_count_swa", ""}, rotary_dim),
      hyperparameters.get_or<double>({"rope.freq_base_swa", ""}, fallback_base));
  rope.magnitude = hyperparameters.get_or<double>({"rope.scaling.attn_factor", ""}, 1);
  return rope;
}

// Returns final_logit_softcapping. Ollama ignores it in its own files of models in which a sliding
// `window` takes effect, and transformers in its multimodal model.
double read_logit_softcap(const ReferenceModel& model, int64_t window) {
  const Hyperparameters& hyperparameters = model.get_hyperparameters();
  const auto cap =
      hyperparameters.get_or<double>({"final_logit_softcapping", "final_logit_softcapping"}, 0);
  const bool is_ignored = hyperparameters.is_gguf()
                              ? is_from_ollama(model) && window > 0 &&
                                    window < hyperparameters.get<int64_t>(kContextLength)
                              : hyperparameters.get_architecture() == "gemma3";
  return is_ignored ? 0 : cap;
}

}  // namespace

Array run_gemma3(const ReferenceModel& model) {
  const Hyperparameters& hyperparameters = model.get_hyperparameters();
  const int64_t head_dim = Gemma::get_head_dim(hyperparameters);
  const RopeSpec global = read_global_rope(model, head_dim);
  const RopeSpec local = read_local_rope(model, head_dim, 2 * std::ssize(global.frequencies));
  const auto window =
      hyperparameters.get_or<int64_t>(kWindow, hyperparameters.is_gguf() ? 0 : 4096);
  return Gemma{.global_rope = global,
               .local_rope = local,
               .window = window,
               .default_period = 6,
               .layer_count_27b = 62,
               .has_qk_norm = true,
               .logit_softcap = read_logit_softcap(model, window)}
      .run(model);
}

}  // namespace temper::reference
