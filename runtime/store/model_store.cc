#include "runtime/store/model_store.h"

#include <fcntl.h>

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/base/log.h"
#include "runtime/formats/gguf.h"
#include "runtime/formats/json_writer.h"
#include "runtime/formats/printable.h"
#include "runtime/store/blobs.h"
#include "runtime/store/hub_cache.h"
#include "runtime/store/transaction.h"

namespace temper {
namespace {

// Limit for all text layers of a model together. The longest licenses are about 50 KB.
constexpr uint64_t kMaxTextBytes = 64 * kMiB;

[[noreturn]] void throw_corrupted(std::string_view model, const std::string& path) {
  fail(ErrorCode::invalid_model, "model '{}' is corrupted: {} {}; pull or create the model again",
       model, path, is_file(path) ? "does not match its digest" : "is missing");
}

CatalogEntry require_entry(const StoreOptions& options, std::string_view name) {
  std::optional<CatalogEntry> entry = find_entry(options, ModelName::parse(name));
  if (!entry) fail(ErrorCode::not_found, "model '{}' not found", name);
  return *std::move(entry);
}

// Returns a function that hashes the weights of `model`, and throws if they are corrupted. It keeps
// the file open, because the model may be removed or replaced before it runs.
std::function<void(const std::stop_token&)> make_weights_verifier(
    const std::string& store_directory, const StoredModel& model) {
  if (!is_file(model.weights_path)) throw_corrupted(model.name, model.weights_path);
  return [store_directory, name = model.name, digest = model.manifest.find_layer("model")->digest,
          file = std::make_shared<const File>(model.weights_path, O_RDONLY)](
             const std::stop_token& cancel) {
    const TransferOptions options{.cancel = cancel};
    if (!verify_blob(store_directory, fmt::format("/proc/self/fd/{}", file->get_descriptor()),
                     digest, [&](std::string_view) { options.throw_if_cancelled(); })) {
      throw_corrupted(name, file->get_path());
    }
  };
}

class ModelReader {
 public:
  ModelReader(const StoreOptions& options, const CatalogEntry& entry) : entry_(entry) {
    model_.name = entry.short_name;
    model_.is_read_only = entry.store_directory != options.directory;
    model_.manifest_text = entry.read_manifest_text();
    model_.digest = get_digest_hex(compute_digest(model_.manifest_text));
    model_.modified = get_modification_time(entry.get_path());
  }

  const std::string& get_manifest_text() const { return model_.manifest_text; }

  const ModelSummary& read_summary() {
    model_.manifest = Manifest::parse(model_.manifest_text, entry_.get_path());
    for (const Layer& layer : model_.manifest.get_all_layers()) model_.size += layer.size;
    const Layer& config = model_.manifest.config;
    model_.details = ModelDetails::parse(read_layer_text(config), get_layer_path(config));
    return model_;
  }

  StoredModel read_model() {
    read_summary();
    if (const Layer* weights = model_.manifest.find_layer("model")) {
      model_.weights_path = get_layer_path(*weights);
    } else {
      fail(ErrorCode::unsupported, "model '{}' has no GGUF weights", model_.name);
    }
    for (const Layer& layer : model_.manifest.layers) read_setting(layer, model_.settings);
    // If a renderer is set, the template is only a placeholder.
    if (!model_.details.renderer.empty()) model_.settings.go_template.clear();
    return std::move(model_);
  }

 private:
  std::string get_layer_path(const Layer& layer) const {
    return get_blob_path(entry_.store_directory, layer.digest);
  }

  std::string read_layer_text(const Layer& layer) {
    const std::string path = get_layer_path(layer);
    if (!is_file(path)) throw_corrupted(model_.name, path);
    std::string text = read_file(path, remaining_text_bytes_);
    if (compute_digest(text) != layer.digest) throw_corrupted(model_.name, path);
    remaining_text_bytes_ -= text.size();
    return text;
  }

  void read_setting(const Layer& layer, ModelSettings& settings) {
    const std::string_view kind = layer.get_kind();
    if (kind == "template" || kind == "prompt") {
      settings.go_template = read_layer_text(layer);
    } else if (kind == "system") {
      settings.system = read_layer_text(layer);
    } else if (kind == "license") {
      settings.licenses.push_back(read_layer_text(layer));
    } else if (kind == "params") {
      settings.parameters =
          read_parameters(JsonDocument(read_layer_text(layer), get_layer_path(layer)).get_root());
    } else if (kind == "messages") {
      settings.messages = parse_messages(read_layer_text(layer), get_layer_path(layer));
    }
  }

  const CatalogEntry& entry_;
  StoredModel model_;
  uint64_t remaining_text_bytes_ = kMaxTextBytes;
};

// Calls `read`, and retries if it fails and the manifest has changed. Readers take no lock, so a
// model's layers may be garbage-collected while they are read.
template <class Read>
auto read_with_retry(const StoreOptions& options, const CatalogEntry& entry, Read read) {
  while (true) {
    ModelReader reader(options, entry);
    try {
      return (reader.*read)();
    } catch (const Error&) {
      if (entry.read_manifest_text() == reader.get_manifest_text()) throw;
    }
  }
}

}  // namespace

bool is_model_path(const std::string& path) {
  return is_file(path) || is_file(path + "/config.json");
}

std::string to_json(const Progress& progress) {
  JsonObjectText line = {{"status", progress.status}};
  if (!progress.digest.empty()) line.add_member("digest", progress.digest);
  if (progress.total > 0)
    line.add_member("total", progress.total).add_member("completed", progress.completed);
  return line.get_text();
}

std::vector<ModelSummary> ModelStore::list_models() const {
  std::vector<ModelSummary> models;
  for (const CatalogEntry& entry : list_entries(options_)) {
    try {
      models.push_back(read_with_retry(options_, entry, &ModelReader::read_summary));
    } catch (const Error& error) {
      if (is_file(entry.get_path())) {
        log(LogLevel::warning, "{} is omitted: {}", entry.short_name, error.what());
      }
    }
  }
  std::ranges::stable_sort(models, std::greater(), &ModelSummary::modified);
  return models;
}

bool ModelStore::contains(std::string_view name) const {
  const std::optional<ModelName> parsed = ModelName::try_parse(name);
  return parsed && find_entry(options_, *parsed);
}

StoredModel ModelStore::get_model(std::string_view name) const {
  return read_with_retry(options_, require_entry(options_, name), &ModelReader::read_model);
}

ModelFile ModelStore::open_weights(const StoredModel& model, WeightsVerification* deferred) const {
  reject_adapter(model.manifest, model.name);
  auto verify = make_weights_verifier(options_.directory, model);
  if (deferred != nullptr && has_verification_stamp(options_.directory, model.weights_path,
                                                    model.manifest.find_layer("model")->digest)) {
    deferred->schedule(std::move(verify));
  } else {
    verify({});
  }
  ModelFile file = open_gguf(model.weights_path);
  if (!model.details.renderer.empty() && !file.get_metadata().contains("tokenizer.chat_template")) {
    fail(ErrorCode::unsupported,
         "model '{}' needs Ollama's built-in renderer '{}'; create a model from it with a "
         "TEMPLATE",
         model.name, make_printable(model.details.renderer));
  }
  return file;
}

void ModelStore::copy_model(std::string_view source, std::string_view destination) const {
  const ModelName name = ModelName::parse(destination);
  const CatalogEntry entry = require_entry(options_, source);
  const std::string manifest = entry.read_manifest_text();
  const ProgressSink ignore_progress = [](const Progress&) {};
  const Transaction transaction(options_, ignore_progress);
  for (const Layer& layer : Manifest::parse(manifest, entry.get_path()).get_all_layers())
    transaction.retain_layer(layer);
  transaction.commit(name, manifest);
}

void ModelStore::remove_model(std::string_view name) const {
  const std::optional<HubName> hub_name = HubName::parse(name);
  const bool had_download = hub_name && remove_hub_download(*hub_name, options_);
  if (had_download && !contains(name)) return;
  const CatalogEntry entry = require_entry(options_, name);
  if (entry.store_directory != options_.directory) {
    if (had_download) return;
    fail(ErrorCode::invalid_argument,
         "model '{}' is in Ollama's store, {}, which Temper only reads; remove it with Ollama",
         name, entry.store_directory);
  }
  remove_entry(options_, entry);
}

bool ModelStore::has_blob(std::string_view digest) const {
  return verify_blob(options_.directory, get_blob_path(options_.directory, digest), digest);
}

}  // namespace temper
