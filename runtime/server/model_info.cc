#include "runtime/server/model_info.h"

#include <fmt/format.h>

#include <optional>

#include "runtime/model/model_spec.h"
#include "runtime/store/blobs.h"
#include "runtime/text/pre_tokenizer_names.h"

namespace temper::server {

ModelInfo::ModelInfo(ModelFile metadata_file)
    : file(std::move(metadata_file)),
      config(read_model_config(file)),
      tokenizer(load_tokenizer(file)) {}

struct ModelInfoCache::Entry {
  std::mutex mutex;  // Held while loading, which must not block requests for other models.
  std::optional<ModelInfo> info;
};

std::shared_ptr<ModelInfoCache::Entry> ModelInfoCache::find_or_add_entry(const std::string& key) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(entries_, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<Entry> entry = entries_[key].lock();
  if (!entry) entries_[key] = entry = std::make_shared<Entry>();
  return most_recent_ = entry;
}

std::shared_ptr<const ModelInfo> ModelInfoCache::get(const std::string& weights_path) {
  const std::shared_ptr<Entry> entry = find_or_add_entry(fmt::format(
      "{} {}", weights_path, get_modification_time(weights_path).time_since_epoch().count()));
  const std::scoped_lock lock(entry->mutex);
  if (!entry->info) {
    ModelFile file = open_model_metadata(weights_path);
    if (needs_pre_tokenizer(file)) set_pre_tokenizer(file, pre_tokenizer_);
    entry->info.emplace(std::move(file));
  }
  return {entry, &*entry->info};
}

}  // namespace temper::server
