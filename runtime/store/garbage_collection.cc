#include "runtime/store/garbage_collection.h"

#include <sys/stat.h>

#include <algorithm>
#include <ctime>
#include <set>

#include "runtime/base/error.h"
#include "runtime/base/log.h"
#include "runtime/store/blobs.h"
#include "runtime/store/catalog.h"
#include "runtime/store/staging_file.h"

namespace temper {
namespace {

bool is_older_than_one_day(const std::string& path) {
  struct stat status{};
  return lstat(path.c_str(), &status) == 0 &&
         std::time(nullptr) - status.st_mtime > time_t{24} * 60 * 60;
}

// Returns the digest at the start of the file name of a download or a verification stamp.
std::string parse_digest_prefix(const std::string& name) { return "sha256:" + name.substr(0, 64); }

void collect_blobs(const std::string& store_directory, const BlobLocks& locks,
                   std::span<const Layer> released_layers) {
  std::set<std::string> used;
  for (const CatalogEntry& entry : list_store_entries(store_directory)) {
    for (const Layer& layer : entry.read_manifest().get_all_layers()) used.insert(layer.digest);
  }
  for (std::string digest : list_directory_if_exists(store_directory + "/blobs")) {
    std::ranges::replace(digest, '-', ':');
    if (!is_digest(digest) || used.contains(digest) ||
        !locks.try_lock_for_removal(get_digest_hex(digest)))
      continue;
    const std::string path = get_blob_path(store_directory, digest);
    if (std::ranges::count(released_layers, digest, &Layer::digest) > 0 ||
        is_older_than_one_day(path)) {
      remove_recursively(path);
    }
  }
}

void collect_downloads(const std::string& store_directory, const BlobLocks& locks) {
  for (const std::string& name : list_directory_if_exists(store_directory + "/downloads")) {
    const std::string path = fmt::format("{}/downloads/{}", store_directory, name);
    if (is_digest(parse_digest_prefix(name)) && is_older_than_one_day(path) &&
        locks.try_lock_for_removal(name)) {
      remove_recursively(path);
    }
  }
}

void collect_verification_stamps(const StoreOptions& options) {
  for (const std::string& name : list_directory_if_exists(options.directory + "/verified")) {
    const std::string digest = parse_digest_prefix(name);
    if (is_digest(digest) && !is_file(get_blob_path(options.directory, digest)) &&
        !is_file(get_blob_path(options.ollama_directory, digest))) {
      remove_recursively(fmt::format("{}/verified/{}", options.directory, name));
    }
  }
}

}  // namespace

void collect_garbage(const StoreOptions& options, const BlobLocks& locks,
                     std::span<const Layer> released_layers) {
  try {
    collect_downloads(options.directory, locks);
    collect_blobs(options.directory, locks, released_layers);
    collect_verification_stamps(options);
  } catch (const Error& error) {
    log(LogLevel::warning, "unused layers are kept: {}", error.what());
  }
}

}  // namespace temper
