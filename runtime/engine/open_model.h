// Resolves a MODEL argument to its metadata and tensors.
#pragma once

#include <string_view>

#include "runtime/formats/model_file.h"
#include "runtime/store/model_settings.h"

namespace temper {

// `model` is synthetic:SHAPE:TYPE, or anything that `locate_model` accepts.
ModelFile open_model(std::string_view model);

class WeightsVerification;

struct ModelWithSettings {
  ModelFile file;
  ModelSettings settings;  // Empty unless the model is in the store.
};

// Like open_model(), but pulls a hub model into the store. If `deferred` is given, the hashing of
// stored weights may be scheduled there.
ModelWithSettings open_model_with_settings(std::string_view model,
                                           WeightsVerification* deferred = nullptr);

}  // namespace temper
