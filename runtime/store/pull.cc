#include "runtime/store/pull.h"

#include <fcntl.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/base/letter_case.h"
#include "runtime/store/blobs.h"
#include "runtime/store/create.h"
#include "runtime/store/hub.h"
#include "runtime/store/hub_cache.h"
#include "runtime/store/registry.h"
#include "runtime/store/support_check.h"
#include "runtime/store/transaction.h"
#include "runtime/text/unicode.h"

namespace temper {
namespace {

// Part of a hub model's source digest. Increment it when the same files convert to a different
// GGUF file, so that the next pull converts them again.
constexpr int kConversionVersion = 1;

// An exclusive lock on a path under downloads/. The files there persist, so that a later process
// can resume.
class DownloadLock {
 public:
  DownloadLock(const StoreOptions& options, std::string_view digest, const ProgressSink& progress)
      : locks_(options.directory),
        path_(fmt::format("{}/downloads/{}", options.directory, get_digest_hex(digest))) {
    locks_.pin(get_digest_hex(digest));
    for (bool has_reported = false; !locks_.try_lock_download(get_digest_hex(digest));
         has_reported = true) {
      if (!has_reported) progress({"waiting for another pull"});
      options.transfer_options.throw_if_cancelled();
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
    create_directories(options.directory + "/downloads");
  }

  const std::string& get_path() const { return path_; }

 private:
  BlobLocks locks_;
  std::string path_;
};

// Throws `limit_exceeded` if the rest of `layer` does not fit on the disk of `store_directory`.
void require_disk_space(const std::string& store_directory, const Layer& layer) {
  uint64_t available_bytes = 0;
  for (const std::string& name : list_directory_if_exists(store_directory + "/downloads")) {
    if (name.starts_with(get_digest_hex(layer.digest))) {
      available_bytes += get_file_size(fmt::format("{}/downloads/{}", store_directory, name));
    }
  }
  struct statvfs disk{};
  // Some file systems do not report their size.
  if (statvfs(store_directory.c_str(), &disk) != 0 || disk.f_blocks == 0) return;
  available_bytes += uint64_t{disk.f_bfree} * disk.f_frsize;
  if (layer.size > available_bytes) {
    fail(ErrorCode::limit_exceeded, "a layer of {} does not fit in '{}', which has {} free",
         format_bytes(layer.size), store_directory, format_bytes(available_bytes));
  }
}

// Pins the blob of `layer`, and returns true if the store has it intact or can import it from
// Ollama's. It always hashes the blob, because a pull must repair silent corruption.
bool reuse_layer(const StoreOptions& options, const Transaction& transaction, const Layer& layer) {
  transaction.pin(layer.digest);
  return verify_blob(options.directory, get_blob_path(options.directory, layer.digest),
                     layer.digest,
                     [&](std::string_view) { options.transfer_options.throw_if_cancelled(); }) ||
         transaction.import_blob(layer);
}

constexpr std::initializer_list<ErrorCode> kRejectionCodes = {ErrorCode::invalid_model,
                                                              ErrorCode::unsupported};

// Runs `work`. If it throws one of `codes`, removes `path`, which would be rejected again.
void remove_if_rejected(const std::string& path, std::initializer_list<ErrorCode> codes,
                        const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    if (std::ranges::count(codes, error.code()) > 0) remove_recursively(path);
    throw;
  }
}

class RegistryPull {
 public:
  RegistryPull(const StoreOptions& options, ModelName name, bool is_plain_http,
               const ProgressSink& progress)
      : options_(options),
        name_(std::move(name)),
        registry_(name_, is_plain_http, options.transfer_options),
        progress_(progress),
        transaction_(options, progress) {}

  void run() {
    progress_({"pulling manifest"});
    const std::string text = registry_.fetch_manifest();
    const Manifest manifest = Manifest::parse(text, "the manifest of " + name_.to_string());
    const Layer* weights = manifest.find_layer("model");
    if (weights == nullptr) {
      fail(ErrorCode::unsupported, "{} has no GGUF weights", name_.to_string());
    }
    reject_adapter(manifest, name_.to_string());
    fetch_layer(manifest.config);
    check_config(manifest.config);
    for (const Layer& layer : manifest.layers) fetch_layer(layer, &layer == weights);
    progress_({"verifying sha256 digest"});
    for (const Layer& layer : manifest.get_all_layers()) check_size(layer);
    transaction_.commit(name_, text);
    progress_({"success"});
  }

 private:
  void fetch_layer(const Layer& layer, bool is_weights = false) {
    transaction_.pin(layer.digest);
    const DownloadLock download_lock(options_, layer.digest, progress_);
    ProgressReporter reporter(
        progress_, {.status = fmt::format("pulling {:.12}", get_digest_hex(layer.digest)),
                    .digest = layer.digest,
                    .total = layer.size});
    if (!reuse_layer(options_, transaction_, layer)) {
      download_layer(layer, is_weights, download_lock.get_path(), reporter);
    } else if (is_weights) {
      check_model_supported(open_model_file(get_blob_path(options_.directory, layer.digest)));
    }
    reporter.set_completed(layer.size);
  }

  void download_layer(const Layer& layer, bool is_weights, const std::string& path,
                      ProgressReporter& reporter) {
    require_disk_space(options_.directory, layer);
    Download job = registry_.make_blob_download(layer);
    job.path = path;
    job.progress = [&](uint64_t completed_bytes) { reporter.set_completed(completed_bytes); };
    if (is_weights) {
      job.check_prefix = [&](const std::string& partial_path) {
        return check_gguf_prefix_supported(partial_path, name_.to_string());
      };
    }
    download_file(job);
    if (is_weights) {
      remove_if_rejected(path, kRejectionCodes,
                         [&] { check_model_supported(open_model_file(path)); });
    }
    publish_blob(options_.directory, File(path, O_RDONLY), layer.digest);
  }

  // Rejects the architecture that the `config` layer declares, if Temper cannot run it.
  void check_config(const Layer& config) const {
    const std::string path = get_blob_path(options_.directory, config.digest);
    const ModelDetails details = ModelDetails::parse(read_file(path, Manifest::kMaxBytes), path);
    if (!details.family.empty()) check_architecture_supported(details.family, name_.to_string());
  }

  void check_size(const Layer& layer) const {
    const uint64_t size = get_file_size(get_blob_path(options_.directory, layer.digest));
    if (size != layer.size) {
      fail(ErrorCode::invalid_model, "the manifest gives {} bytes for {}, which has {}", layer.size,
           layer.digest, size);
    }
  }

  const StoreOptions& options_;
  ModelName name_;
  Registry registry_;
  const ProgressSink& progress_;
  Transaction transaction_;
};

// The hub serves files and not layers, so this downloads them and creates a model from them.
class HubPull {
 public:
  HubPull(StoreOptions options, const ModelName& name, HubName hub_name,
          const ProgressSink& progress)
      : options_(std::move(options)),
        name_(name.to_string()),
        hub_name_(std::move(hub_name)),
        progress_(progress),
        transaction_(options_, progress) {
    options_.progress = [this](const DownloadProgress& download) { report_download(download); };
  }

  void run() {
    progress_({"pulling manifest"});
    const DownloadLock download_lock(options_, compute_digest(to_lower_case(name_)), progress_);
    HubRevision revision(hub_name_, options_);
    CreateSpec spec{.source_digest = compute_digest(
                        fmt::format("{}\n{}", kConversionVersion, revision.describe_files()))};
    if (is_up_to_date(spec.source_digest)) return progress_({"success"});
    spec.settings = revision.fetch_settings();
    validate_settings(spec.settings);
    const std::string& directory = download_lock.get_path();
    try {
      // One corrupted download must not discard the other files.
      remove_if_rejected(directory, {ErrorCode::unsupported},
                         [&] { fetch_weights(revision, directory, spec); });
      remove_if_rejected(directory, kRejectionCodes,
                         [&] { create_model(ModelStore(options_), name_, spec, progress_); });
    } catch (const Error& error) {
      if (std::ranges::count(kRejectionCodes, error.code()) == 0) throw;
      // Name the repository's file, and not the download that was removed.
      throw Error(error.code(),
                  unicode::replace_all(error.what(), directory, "hf.co/" + hub_name_.repository));
    }
    remove_recursively(directory);
    // The stored model now shadows it.
    if (find_hub_download(hub_name_, options_)) remove_hub_download(hub_name_, options_);
  }

 private:
  // Returns true if the stored model was created from `source_digest`, and is intact.
  bool is_up_to_date(const std::string& source_digest) const {
    std::optional<StoredModel> model;
    try {
      model = ModelStore(options_).get_model(name_);
    } catch (const Error&) {
      return false;  // Missing or corrupted.
    }
    return !model->is_read_only && model->details.source_digest == source_digest &&
           std::ranges::all_of(model->manifest.layers, [&](const Layer& layer) {
             return reuse_layer(options_, transaction_, layer);
           });
  }

  // Downloads the weights into `directory` unless the store has them, and names them in `spec`.
  void fetch_weights(HubRevision& revision, const std::string& directory, CreateSpec& spec) const {
    const auto download = [&] {
      return directory + "/" +
             revision.download_model(
                 {.directory = directory,
                  .reuse_directory = get_hub_cache_directory(hub_name_, options_),
                  .reject_unsupported = true});
    };
    const std::optional<Layer> layer = revision.find_weights_layer();
    if (!layer) {
      spec.path = download();
      return;
    }
    if (!reuse_layer(options_, transaction_, *layer)) {
      const std::string path = download();
      check_model_supported(open_model_file(path));
      publish_blob(options_.directory, File(path, O_RDONLY), layer->digest);
    }
    spec.files = {{"model.gguf", layer->digest}};
  }

  void report_download(const DownloadProgress& download) {
    if (std::exchange(current_file_, download.file) != download.file) {
      reporter_.emplace(progress_, Progress{"pulling " + current_file_,
                                            compute_digest(current_file_), download.total_bytes});
    }
    reporter_->set_completed(download.completed_bytes);
  }

  StoreOptions options_;
  std::string name_;
  HubName hub_name_;
  const ProgressSink& progress_;
  Transaction transaction_;
  std::string current_file_;
  std::optional<ProgressReporter> reporter_;
};

// Returns the registry for `name`, which has no host: the configured one, or else the one that the
// stored model of that name came from.
std::string choose_registry_host(const StoreOptions& options, const ModelName& name) {
  if (std::string host = get_registry_host(options); !host.empty()) return host;
  const std::optional<CatalogEntry> entry = find_entry(options, name);
  if (entry && entry->name.host != kLocalHost) return entry->name.host;
  fail(ErrorCode::invalid_argument,
       "'{0}' names no registry, and Temper has no default one. Pull the model from Hugging Face "
       "by its repository, as in `temper pull hf.co/HuggingFaceTB/SmolLM2-135M-Instruct`; or run "
       "`ollama pull {0}`, whose models Temper uses in place; or set TEMPER_REGISTRY to a "
       "registry's host",
       name.to_string());
}

}  // namespace

void pull_model(const ModelStore& store, std::string_view name, const PullOptions& options,
                const ProgressSink& progress) {
  StoreOptions store_options = store.get_options();
  store_options.transfer_options.stall_timeout = options.stall_timeout;
  store_options.transfer_options.cancel = options.cancel;
  ModelName parsed = ModelName::parse(name);
  if (std::optional<HubName> hub_name = HubName::parse(name)) {
    return HubPull(store_options, parsed, *std::move(hub_name), progress).run();
  }
  if (parsed.host.empty()) parsed.host = choose_registry_host(store_options, parsed);
  const bool is_plain_http =
      options.insecure || name.starts_with("http://") ||
      (equals_ignoring_case(parsed.host, get_registry_host(store_options)) &&
       store_options.registry.starts_with("http://") && !name.starts_with("https://"));
  RegistryPull(store_options, std::move(parsed), is_plain_http, progress).run();
}

}  // namespace temper
