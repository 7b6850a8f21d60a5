// Resolves a MODEL argument to a local path.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "runtime/store/model_store.h"

namespace temper {

// Returns the name under which `store` has the MODEL argument `model`, or nullopt. A model file or
// directory of that name takes precedence. Every spelling of a hub name finds the same model.
std::optional<std::string> find_stored_name(const ModelStore& store, std::string_view model);

// Like find_stored_name(), but first pulls a hub model that is neither stored nor downloaded.
std::optional<std::string> find_or_pull_stored_name(const ModelStore& store,
                                                    std::string_view model);

// Returns a path for open_model_file(). `model` is a GGUF file, a Hugging Face directory, a stored
// model (whose weights are verified), or hf.co/OWNER/NAME[:QUANT], whose files are downloaded
// unless they are cached.
std::string locate_model(std::string_view model,
                         const StoreOptions& options = StoreOptions::from_environment());

}  // namespace temper
