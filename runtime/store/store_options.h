// Where a model store is, and how it downloads.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "runtime/store/http.h"

namespace temper {

struct DownloadProgress {
  std::string_view file;
  uint64_t completed_bytes;
  uint64_t total_bytes;
};

struct StoreOptions {
  std::string directory;  // The store's root directory.
  std::string endpoint;   // The base URL of the Hugging Face hub.
  std::string token;      // Sent only to the hub, never to a redirect target.
  // May throw to cancel the download. The partial file is retained for the next attempt.
  std::function<void(const DownloadProgress&)> progress;
  std::string ollama_directory;  // A read-only store. It need not exist.
  std::string registry;          // [http://]HOST[:PORT], for names without a host. May be empty.
  TransferOptions transfer_options;
  bool is_hub_offline = false;  // If true, a request to the hub is an error.

  // Reads TEMPER_MODELS (default ~/.temper/models), OLLAMA_MODELS (default ~/.ollama/models),
  // TEMPER_REGISTRY, and huggingface_hub's variables and token file. Progress is printed to stderr.
  static StoreOptions from_environment();
};

}  // namespace temper
