// Creates a stored model from weight files or from another stored model.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "runtime/store/model_store.h"

namespace temper {

struct CreateSpec {
  // The source of the weights. Exactly one of these three is set.
  std::string from;  // A stored model, whose settings are inherited.
  std::string path;  // A GGUF file, a model directory or synthetic:SHAPE:TYPE.
  std::map<std::string, std::string> files;  // Uploaded files: file name to "sha256:HEX".

  // Each non-empty setting replaces the inherited one. Parameters are merged by name, and licenses
  // are appended.
  ModelSettings settings;
  std::string quantize;       // A quantization such as "q4_k_m", or empty to keep the tensor types.
  std::string pre_tokenizer;  // If not empty, it is written into the weights' metadata.
  std::string source_digest;  // Stored as ModelDetails::source_digest.
};

// Throws if a model with `settings` could not be used: for a template's syntax, or a parameter's
// range.
void validate_settings(const ModelSettings& settings);

// Creates the model `name`, atomically replacing any existing one. The last status sent to
// `progress` is "success". A model that Temper cannot run is rejected before it is stored.
void create_model(const ModelStore& store, std::string_view name, const CreateSpec& spec,
                  const ProgressSink& progress);

}  // namespace temper
