// The argument and flags of every command that loads a model.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "cli/activity.h"
#include "cli/rig_flags.h"
#include "runtime/base/log.h"
#include "runtime/engine/open_model.h"
#include "runtime/engine/parameters.h"
#include "runtime/model/memory_fit.h"
#include "runtime/model/model.h"
#include "runtime/text/pre_tokenizer_names.h"

namespace temper::cli {

inline ElementType parse_cache_type(std::string_view name) {
  const std::optional<ElementType> type = parse_element_type(name);
  if (!type) {
    fail(ErrorCode::invalid_argument, "--cache-type is '{}'; use f16, bf16, f32 or q8_0", name);
  }
  return *type;
}

inline Model load_model(const ModelFile& file, const Rig& rig, const ModelOptions& options) {
  const Activity activity("loading the model");
  return {file, rig.devices(), options};
}

// As load_model(), but if the requested context does not fit in memory, loads the longest that
// does.
inline Model load_model_to_fit(const ModelFile& file, const Rig& rig, const ModelOptions& options) {
  if (options.context_length <= ModelOptions::kDefaultContextLength) {
    return load_model(file, rig, options);
  }
  const ModelOptions fitted = fit_options_to_memory(file, rig.devices(), options);
  if (fitted.context_length < options.context_length) {
    log(LogLevel::warning, "the free memory is enough for a context of {} tokens, not {}",
        fitted.context_length.value_or(0), options.context_length.value_or(0));
  }
  return load_model(file, rig, fitted);
}

class ModelFlags {
 public:
  // Declares MODEL and the flags on `command`, which keeps pointers into this object.
  void add_to(Command& command) {
    command.add_option("MODEL", model_,
                       "A stored model, a GGUF file, a Hugging Face directory, hf.co/OWNER/NAME or "
                       "synthetic:SHAPE:TYPE",
                       Command::Presence::required);
    rig_.add_to(command);
    rig_.add_deterministic_flag(command);
    command.add_option("--context", options_.context_length, "Maximum tokens in a sequence");
    command.add_option("--batch", options_.batch_size, "Tokens in one forward pass");
    command.add_option("--cache-type", cache_type_,
                       "Format of the KV cache: f16, bf16, f32 or q8_0");
    command.add_option("--gpu-layers", options_.gpu_layer_count,
                       "Maximum layers to run on GPUs; by default all that fit");
    command.add_option("--gpu-expert-layers", options_.gpu_expert_layer_count,
                       "Maximum layers whose experts are on GPUs; by default all that fit");
    command.add_option("--pre-tokenizer", pre_tokenizer_, kPreTokenizerHelp);
  }

  ModelFile open_file() const {
    ModelFile file = open_model(model_);
    set_pre_tokenizer(file, pre_tokenizer_);
    return file;
  }
  // The settings include the sampling defaults of the model's own files.
  ModelWithSettings open_with_settings(WeightsVerification* deferred) const {
    ModelWithSettings model = open_model_with_settings(model_, deferred);
    set_pre_tokenizer(model.file, pre_tokenizer_);
    add_generation_defaults(model.file, model.settings.parameters);
    return model;
  }
  void set_from_parameters(const Parameters& parameters) { apply_parameters(parameters, options_); }
  Rig open_rig() const { return rig_.open_devices(); }
  const RigFlags& get_rig_flags() const { return rig_; }

  // Returns the MODEL argument as it was given.
  const std::string& get_argument() const { return model_; }

  ModelOptions get_options() const {
    ModelOptions result = options_;
    result.cache_type = parse_cache_type(cache_type_);
    return result;
  }

 private:
  std::string model_;
  std::string pre_tokenizer_;
  RigFlags rig_;
  ModelOptions options_;
  std::string cache_type_ = "f16";
};

}  // namespace temper::cli
