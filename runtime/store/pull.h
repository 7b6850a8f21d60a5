// Downloads a model from a registry or the Hugging Face hub into the store.
#pragma once

#include <chrono>
#include <stop_token>
#include <string_view>

#include "runtime/store/model_store.h"

namespace temper {

struct PullOptions {
  bool insecure = false;  // Use plain HTTP. "http://" before the host has the same effect.
  // Throws `cancelled` within a second, even if the registry is unresponsive.
  std::stop_token cancel;
  std::chrono::seconds stall_timeout =
      // A transfer that receives nothing for this long is retried.
      TransferOptions().stall_timeout;
};

// Downloads the layers of `name` that are missing or corrupted, resuming partial downloads, and
// then atomically replaces any model of that name. The last status sent to `progress` is "success".
//
// A name without a host uses the registry in the store's options, and throws `invalid_argument` if
// there is none. An unknown model or an unreachable registry throws `not_found`, and a digest
// mismatch `invalid_model`.
void pull_model(const ModelStore& store, std::string_view name, const PullOptions& options,
                const ProgressSink& progress);

}  // namespace temper
