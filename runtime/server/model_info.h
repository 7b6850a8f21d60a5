// What the server process needs of a model to build a prompt before a runner has loaded it.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "runtime/formats/model_file.h"
#include "runtime/model/config.h"
#include "runtime/text/tokenizer.h"

namespace temper::server {

struct ModelInfo {
  // `metadata_file` need not have tensors.
  explicit ModelInfo(ModelFile metadata_file);

  ModelFile file;
  ModelConfig config;
  std::unique_ptr<const Tokenizer> tokenizer;
};

// Thread-safe. An entry lives while a caller or a runner holds it, or it is the most recently used.
class ModelInfoCache {
 public:
  // `pre_tokenizer` is used for a vocabulary that names none. It may be empty.
  explicit ModelInfoCache(std::string pre_tokenizer) : pre_tokenizer_(std::move(pre_tokenizer)) {}

  // Returns the information in the GGUF file `weights_path`. It reads the file again if it changed.
  std::shared_ptr<const ModelInfo> get(const std::string& weights_path);

 private:
  struct Entry;

  std::shared_ptr<Entry> find_or_add_entry(const std::string& key);

  const std::string pre_tokenizer_;
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<Entry>> entries_;
  std::shared_ptr<Entry> most_recent_;
};

}  // namespace temper::server
