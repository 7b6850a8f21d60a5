#include "runtime/store/locate.h"

#include <unistd.h>

#include "runtime/base/error.h"
#include "runtime/store/hub_cache.h"
#include "runtime/store/model_name.h"
#include "runtime/store/pull.h"

namespace temper {

std::optional<std::string> find_stored_name(const ModelStore& store, std::string_view model) {
  std::string name(model);
  if (is_model_path(name)) return std::nullopt;
  if (store.contains(name)) return name;
  const std::optional<HubName> hub_name = HubName::parse(model);
  if (hub_name && store.contains(hub_name->to_string())) return hub_name->to_string();
  return std::nullopt;
}

std::optional<std::string> find_or_pull_stored_name(const ModelStore& store,
                                                    std::string_view model) {
  if (std::optional<std::string> name = find_stored_name(store, model)) return name;
  if (is_model_path(std::string(model))) return std::nullopt;
  const std::optional<HubName> hub_name = HubName::parse(model);
  const StoreOptions& options = store.get_options();
  if (!hub_name || find_hub_download(*hub_name, options)) return std::nullopt;
  std::string name = hub_name->to_string();
  if (!ModelName::try_parse(name)) return std::nullopt;
  pull_model(store, name, {}, [&](const Progress& progress) {
    constexpr std::string_view kPrefix = "pulling ";
    if (!options.progress || progress.digest.empty()) return;
    options.progress({progress.status.substr(kPrefix.size()), progress.completed, progress.total});
  });
  return name;
}

std::string locate_model(std::string_view model, const StoreOptions& options) {
  const ModelStore store(options);
  if (const std::optional<std::string> name = find_stored_name(store, model)) {
    const StoredModel stored = store.get_model(*name);
    store.open_weights(stored);
    return stored.weights_path;
  }
  if (const std::optional<HubName> name = HubName::parse(model)) {
    return fetch_hub_download(*name, options);
  }
  std::string path(model);
  if (access(path.c_str(), F_OK) != 0 && errno == ENOENT) {
    fail(ErrorCode::not_found,
         "there is no model '{}': give a GGUF file, a Hugging Face directory, hf.co/OWNER/NAME, or "
         "a name that `temper list` shows",
         model);
  }
  return path;
}

}  // namespace temper
