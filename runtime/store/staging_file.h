// Temporary files inside a store, which become visible only when they are published.
#pragma once

#include <string>
#include <vector>

#include "runtime/base/file.h"
#include "runtime/store/blob_locks.h"

namespace temper {

// A new directory under work/. The destructor removes it recursively. If the process is killed, the
// next instance removes it.
class StagingDirectory {
 public:
  explicit StagingDirectory(const std::string& store_directory);
  ~StagingDirectory();

  const std::string& get_path() const { return path_; }

 private:
  BlobLocks locks_;
  std::string path_;
};

// A temporary file in its own staging directory.
class StagingFile {
 public:
  explicit StagingFile(const std::string& store_directory);

  const File& get_file() const { return file_; }

 private:
  StagingDirectory staging_directory_;
  File file_;
};

// Renames the complete `file` to `path`, and syncs both its contents and its directory entry.
void publish_file(const File& file, const std::string& path);

// Returns the names in a directory, or an empty list if it is missing or is removed concurrently.
std::vector<std::string> list_directory_if_exists(const std::string& directory);

}  // namespace temper
