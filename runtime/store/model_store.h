// Models as content-addressed layers and manifests, in Ollama's layout:
//
//   manifests/HOST/NAMESPACE/MODEL/TAG   a model's list of layers
//   blobs/sha256-HEX                     a layer, which any number of models may share
//
// Ollama deletes unknown files in those two directories, so Temper's own files are beside them:
//
//   work/                                staging directories
//   downloads/                           partial downloads
//   verified/                            verification stamps of large blobs
//   hf.co/                               see hub_cache.h
//   lock                                 see blob_locks.h
//
// A second store, Ollama's own, is searched after this one and never written to.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/formats/model_file.h"
#include "runtime/store/manifest.h"
#include "runtime/store/model_settings.h"
#include "runtime/store/store_options.h"
#include "runtime/store/weights_verification.h"

namespace temper {

// Returns true if `path` is a file, or a directory that contains config.json.
bool is_model_path(const std::string& path);

struct ModelSummary {
  std::string name;    // The shortest name that resolves to the model, with its tag.
  std::string digest;  // SHA-256 of the manifest, in hexadecimal.
  uint64_t size = 0;   // Total size of all layers, in bytes.
  std::chrono::system_clock::time_point modified;
  ModelDetails details;
  bool is_read_only = false;  // True if the model is in Ollama's store.
};

struct StoredModel : ModelSummary {
  Manifest manifest;
  ModelSettings settings;
  std::string manifest_text;
  // The GGUF file, not yet verified. Read metadata from it, but open the weights through
  // ModelStore.
  std::string weights_path;
};

// One progress record of `pull` or `create`. Only a transfer has a digest and byte counts.
struct Progress {
  std::string status;
  std::string digest;
  uint64_t total = 0;
  uint64_t completed = 0;
};
// Formats `progress` as a record of Ollama's API.
std::string to_json(const Progress& progress);
// Called at most about ten times a second for each transfer. It may throw to cancel the job.
using ProgressSink = std::function<void(const Progress&)>;

// Has no state besides its options, so any number of threads and processes may use one store at
// once. An invalid name or digest throws `invalid_argument`, an unknown model `not_found`, and a
// corrupted one `invalid_model`.
class ModelStore {
 public:
  explicit ModelStore(StoreOptions options = StoreOptions::from_environment())
      : options_(std::move(options)) {}

  const StoreOptions& get_options() const { return options_; }

  // Returns the models, newest first. A corrupted model is omitted, with a warning.
  std::vector<ModelSummary> list_models() const;
  // Returns false for an unknown or invalid `name`.
  bool contains(std::string_view name) const;
  // Reads and verifies every layer except the weights.
  StoredModel get_model(std::string_view name) const;
  // Verifies and opens the weights of `model`. If `deferred` is given and the file matches its
  // verification stamp, the hashing is scheduled there. Throws `unsupported` if the model needs an
  // adapter or one of Ollama's built-in renderers.
  ModelFile open_weights(const StoredModel& model, WeightsVerification* deferred = nullptr) const;

  // Gives the layers of `source` the name `destination`, replacing any model of that name.
  void copy_model(std::string_view source, std::string_view destination) const;
  // Removes the model, the layers that no other model uses, and the hub files that were downloaded
  // under its name. It also works on a corrupted model.
  void remove_model(std::string_view name) const;

  // Returns true if the store has an intact blob with `digest` ("sha256:HEX"). BlobWriter adds
  // blobs.
  bool has_blob(std::string_view digest) const;

 private:
  StoreOptions options_;
};

}  // namespace temper
