// An atomic change to a store. Blobs are added and pinned first; then one rename publishes the
// manifest. If the process is interrupted, the name still refers to the previous model.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/base/units.h"
#include "runtime/store/blob_locks.h"
#include "runtime/store/blob_writer.h"
#include "runtime/store/catalog.h"
#include "runtime/store/model_store.h"

namespace temper {

// Reports a transfer's progress to `sink`: the first and last counts, and at most ten a second in
// between.
class ProgressReporter {
 public:
  ProgressReporter(const ProgressSink& sink, Progress progress)
      : sink_(sink), progress_(std::move(progress)) {}

  void set_completed(uint64_t completed);
  void add_completed(uint64_t bytes) { set_completed(progress_.completed + bytes); }

 private:
  const ProgressSink& sink_;
  Progress progress_;
  std::optional<Stopwatch> since_report_;
};

class Transaction {
 public:
  // `options` and `progress` must outlive this object.
  Transaction(const StoreOptions& options, const ProgressSink& progress)
      : options_(options), progress_(progress), pins_(options.directory) {}

  // Protects the blob `digest` from garbage collection until this object is destroyed.
  void pin(std::string_view digest) const;

  Layer add_text(std::string media_type, std::string_view text) const;
  Layer add_file(std::string media_type, const std::string& path) const;
  // Moves the staged file at `path` into the store. `digest` is the digest of its contents.
  Layer move_in_file(std::string media_type, const std::string& path, std::string digest) const;
  // Copies the blob of `layer` from Ollama's store. Returns false if it is missing or corrupted
  // there.
  bool import_blob(const Layer& layer) const;
  // Pins the blob of `layer`, importing it from Ollama's store if necessary. Throws `invalid_model`
  // if no intact copy exists.
  void retain_layer(const Layer& layer) const;

  // Publishes `manifest` under `name`. All its blobs must be pinned and in the store.
  void commit(const ModelName& name, std::string_view manifest) const;

 private:
  void copy_to_blob(const std::string& path, BlobWriter& writer) const;

  const StoreOptions& options_;
  const ProgressSink& progress_;
  BlobLocks pins_;
};

// Removes a manifest from Temper's own store, and then collects garbage.
void remove_entry(const StoreOptions& options, const CatalogEntry& entry);

}  // namespace temper
