#include "runtime/engine/parameters.h"

#include <algorithm>

#include "runtime/model/generation_config.h"
#include "runtime/model/hyperparameters.h"

namespace temper {

void apply_parameters(const Parameters& parameters, Request& request) {
  const auto copy_parameter = [&]<class Value>(std::string_view name, Value& target) {
    if (const auto found = parameters.find(name); found != parameters.end()) {
      target = std::get<Value>(found->second);
    }
  };
  const auto copy_unless_negative = [&](std::string_view name, std::optional<uint64_t>& target) {
    if (const auto found = parameters.find(name); found != parameters.end()) {
      const auto value = std::get<int64_t>(found->second);
      target = value < 0 ? std::nullopt : std::optional<uint64_t>(value);
    }
  };
  SamplingOptions& sampling = request.sampling;
  copy_parameter("repeat_last_n", sampling.repeat_last_n);
  copy_parameter("repeat_penalty", sampling.repeat_penalty);
  copy_parameter("presence_penalty", sampling.presence_penalty);
  copy_parameter("frequency_penalty", sampling.frequency_penalty);
  copy_parameter("top_k", sampling.top_k);
  copy_parameter("temperature", sampling.temperature);
  copy_parameter("typical_p", sampling.typical_p);
  copy_parameter("top_p", sampling.top_p);
  copy_parameter("min_p", sampling.min_p);
  copy_parameter("stop", request.stop_strings);
  copy_unless_negative("seed", sampling.seed);
  copy_unless_negative("num_predict", request.max_tokens);
}

void add_generation_defaults(const ModelFile& file, Parameters& parameters) {
  for (const auto& entry : read_generation_defaults(file)) {
    std::visit([&](const auto& value) { parameters.try_emplace(std::string(entry.first), value); },
               entry.second);
  }
}

void apply_parameters(const Parameters& parameters, ModelOptions& options) {
  for (const auto& [name, value] : parameters) {
    const auto* integer = std::get_if<int64_t>(&value);
    if (integer == nullptr || *integer < 0) continue;
    const int64_t count = std::min(*integer, Hyperparameters::kMaxCount);
    if (name == "num_ctx" && count > 0) options.context_length = count;
    if (name == "num_batch" && count > 0) options.batch_size = count;
    if (name == "num_gpu") options.gpu_layer_count = count;
  }
}

}  // namespace temper
