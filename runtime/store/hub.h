// A client of the Hugging Face hub, for one model.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/store/download.h"
#include "runtime/store/hub_name.h"
#include "runtime/store/manifest.h"
#include "runtime/store/model_settings.h"
#include "runtime/store/store_options.h"

namespace temper {

// The files of a model at one commit of its repository, so that all have the same version.
class HubRevision {
 public:
  struct DownloadOptions {
    std::string directory;        // Receives the files, in a subdirectory named after the commit.
    std::string reuse_directory;  // Has the same layout. Files that it has are not downloaded.
    bool reject_unsupported = false;  // Check the metadata before the weights are downloaded.
  };

  // Lists the repository and selects the model's files. `options` must outlive this object.
  HubRevision(HubName name, const StoreOptions& options);

  // Returns a text that changes exactly when one of the model's files does. Downloads none of them.
  std::string describe_files();
  // Returns the weights as a layer, if they are one GGUF file whose SHA-256 the hub reports.
  std::optional<Layer> find_weights_layer();
  // Reads the repository's `template`, `system` and `params` files, as Ollama does.
  ModelSettings fetch_settings() const;
  // Downloads the model, and returns its path relative to `download_options.directory`.
  std::string download_model(const DownloadOptions& download_options);

 private:
  bool has_file(std::string_view file) const;
  std::string get_url(std::string_view file) const;
  std::string fetch_small_file(const std::string& url) const;
  // Returns the download job for `file`, with its size and digest but no path.
  const Download& describe_file(const std::string& file);
  std::string fetch_file(const std::string& file, const DownloadOptions& download_options);

  HubName name_;
  const StoreOptions& options_;
  std::string commit_;
  std::vector<std::string> files_;       // Sorted.
  std::vector<std::string> gguf_parts_;  // Empty for a safetensors model.
  std::map<std::string, Download, std::less<>> described_files_;
};

}  // namespace temper
