// Locks that let threads and processes share a store. Each digest maps to two bytes of the store's
// lock file, locked with fcntl(2): one protects the blob from garbage collection, and one
// serializes its download. Another byte protects the manifests. The kernel releases the locks of a
// process that dies.
#pragma once

#include <string>
#include <string_view>

#include "runtime/base/file.h"

namespace temper {

// The destructor releases all locks. A `key` is a file name that starts with hexadecimal digits.
class BlobLocks {
 public:
  // Creates the store's directories if they are missing.
  explicit BlobLocks(const std::string& store_directory);

  // Protects the files of `key` from garbage collection. Blocks while they are locked for removal.
  void pin(std::string_view key) const;
  // Takes the exclusive lock for removing the files of `key`. Returns false if they are pinned.
  bool try_lock_for_removal(std::string_view key) const;

  // Blocks until it has the exclusive lock on all manifests.
  void lock_manifests() const;

  // Takes the exclusive lock for downloading `key`. Returns false if another download holds it.
  bool try_lock_download(std::string_view key) const;

 private:
  File file_;
};

}  // namespace temper
