#include "reference/models/forward.h"

#include "reference/models/reference_model.h"
#include "runtime/base/error.h"

namespace temper::reference {

std::vector<double> run_forward_pass(const ModelFile& file, std::span<const int32_t> tokens,
                                     ForwardHook* hook, ThreadPool* pool,
                                     const ForwardSettings& settings) {
  struct Architecture {
    std::string_view name;
    Array (*run)(const ReferenceModel&);
  };
  static constexpr Architecture kArchitectures[] = {
      {"llama", run_llama},
      {"mistral", run_llama},
      {"qwen2", run_qwen2},
      {"qwen3", run_qwen3},
      {"gemma3", run_gemma3},
      {"gemma3_text", run_gemma3},
      {"bert", run_bert},
      {"mixtral", run_mixtral},
      {"qwen3moe", run_qwen3_moe},
      {"qwen3_moe", run_qwen3_moe},
      {"gemma2", run_gemma2},
      {"phi3", run_phi3},
      {"gpt-oss", run_gpt_oss},
      {"gpt_oss", run_gpt_oss},
      {"gptoss", run_gpt_oss},
      {"nomic-bert", run_nomic_bert},
      {"nomic_bert", run_nomic_bert},
  };

  const ReferenceModel model(file, tokens, hook, pool, settings);
  for (const auto& [name, run] : kArchitectures) {
    if (name != model.get_hyperparameters().get_architecture()) continue;
    const Array result = run(model);
    return {result.data(), result.data() + result.size()};
  }
  fail(ErrorCode::unsupported, "the reference has no forward pass for the architecture '{}'",
       model.get_hyperparameters().get_architecture());
}

}  // namespace temper::reference
