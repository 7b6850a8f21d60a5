#include "runtime/store/transaction.h"

#include <fcntl.h>
#include <unistd.h>

#include "runtime/base/error.h"
#include "runtime/store/blobs.h"
#include "runtime/store/garbage_collection.h"

namespace temper {
namespace {

// Returns the layers of `entry`, or an empty list if its manifest is missing or corrupted, which
// must not prevent replacing it.
std::vector<Layer> read_layers_if_valid(const CatalogEntry& entry) {
  try {
    return entry.read_manifest().get_all_layers();
  } catch (const Error&) {
    return {};
  }
}

std::string get_parent_path(const std::string& path) { return path.substr(0, path.rfind('/')); }

}  // namespace

void ProgressReporter::set_completed(uint64_t completed) {
  if (since_report_ && completed == progress_.completed) return;
  progress_.completed = completed;
  if (since_report_ && completed < progress_.total && since_report_->get_elapsed() < Seconds(0.1)) {
    return;
  }
  since_report_.emplace();
  sink_(progress_);
}

void Transaction::pin(std::string_view digest) const { pins_.pin(get_digest_hex(digest)); }

Layer Transaction::add_text(std::string media_type, std::string_view text) const {
  BlobWriter writer(options_.directory);
  writer.write(text);
  pin(writer.finish_digest());
  writer.commit(writer.finish_digest());
  return {std::move(media_type), writer.finish_digest(), text.size()};
}

void Transaction::copy_to_blob(const std::string& path, BlobWriter& writer) const {
  ProgressReporter progress_reporter(
      progress_, {.status = "copying the weights", .total = get_file_size(path)});
  read_file_in_chunks(path, [&](std::string_view chunk) {
    writer.write(chunk);
    progress_reporter.add_completed(chunk.size());
  });
}

Layer Transaction::add_file(std::string media_type, const std::string& path) const {
  BlobWriter writer(options_.directory);
  copy_to_blob(path, writer);
  pin(writer.finish_digest());
  // Keep an existing intact copy, so that processes that have it mapped continue to share its
  // pages.
  const std::string blob = get_blob_path(options_.directory, writer.finish_digest());
  if (!verify_blob(options_.directory, blob, writer.finish_digest()))
    writer.commit(writer.finish_digest());
  return {std::move(media_type), writer.finish_digest(), get_file_size(blob)};
}

Layer Transaction::move_in_file(std::string media_type, const std::string& path,
                                std::string digest) const {
  const File file(path, O_RDONLY);
  Layer layer = {std::move(media_type), std::move(digest), file.size()};
  pin(layer.digest);
  publish_blob(options_.directory, file, layer.digest);
  return layer;
}

bool Transaction::import_blob(const Layer& layer) const {
  const std::string path = get_blob_path(options_.ollama_directory, layer.digest);
  if (options_.ollama_directory.empty() || !is_file(path)) return false;
  BlobWriter writer(options_.directory);
  copy_to_blob(path, writer);
  if (writer.finish_digest() != layer.digest) return false;
  writer.commit(layer.digest);
  return true;
}

void Transaction::retain_layer(const Layer& layer) const {
  pin(layer.digest);
  const std::string path = get_blob_path(options_.directory, layer.digest);
  // The stamp is sufficient, because every load hashes the blob.
  if (!has_verification_stamp(options_.directory, path, layer.digest) &&
      !verify_blob(options_.directory, path, layer.digest) && !import_blob(layer)) {
    fail(ErrorCode::invalid_model,
         "the layer {} is missing or corrupted; pull or create its model again", layer.digest);
  }
}

void Transaction::commit(const ModelName& name, std::string_view manifest) const {
  progress_({"writing manifest"});
  const StagingFile staging_file(options_.directory);
  staging_file.get_file().write(manifest);

  const BlobLocks locks(options_.directory);
  locks.lock_manifests();
  const CatalogEntry entry = get_destination_entry(options_, name);
  const std::vector<Layer> released_layers = read_layers_if_valid(entry);
  create_directories(get_parent_path(entry.get_path()));
  publish_file(staging_file.get_file(), entry.get_path());
  collect_garbage(options_, locks, released_layers);
}

void remove_entry(const StoreOptions& options, const CatalogEntry& entry) {
  const BlobLocks locks(options.directory);
  locks.lock_manifests();
  const std::vector<Layer> released_layers = read_layers_if_valid(entry);
  std::string path = entry.get_path();
  if (unlink(path.c_str()) != 0) throw_file_error("remove", path);
  // Remove the directories of the model, its namespace and its host, if they are empty.
  for (int level = 0; level < 3; ++level) {
    path = get_parent_path(path);
    rmdir(path.c_str());
  }
  collect_garbage(options, locks, released_layers);
}

}  // namespace temper
