#include "runtime/engine/open_model.h"

#include "runtime/model/synthetic/synthetic.h"
#include "runtime/store/locate.h"

namespace temper {

ModelFile open_model(std::string_view model) {
  return is_synthetic_name(model) ? make_synthetic_model(model)
                                  : open_model_file(locate_model(model));
}

ModelWithSettings open_model_with_settings(std::string_view model, WeightsVerification* deferred) {
  const ModelStore store;
  const std::optional<std::string> name =
      is_synthetic_name(model) ? std::nullopt : find_or_pull_stored_name(store, model);
  if (!name) return {open_model(model), {}};
  const StoredModel stored = store.get_model(*name);
  return {store.open_weights(stored, deferred), stored.settings};
}

}  // namespace temper
