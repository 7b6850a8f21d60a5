// The temporary name under which a file is written before it is renamed.
#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <string>

#include "runtime/base/error.h"
#include "runtime/base/file.h"

namespace temper {

// Returns a name next to `path` that is unique among the live threads of all processes. Throws if
// `path` is not a regular file or its directory is not writable.
inline std::string make_temporary_name(const std::string& path) {
  // Renaming would replace a device such as /dev/null.
  struct stat status{};
  if (stat(path.c_str(), &status) == 0 && !S_ISREG(status.st_mode)) {
    fail(ErrorCode::invalid_argument, "cannot write '{}': it is not a regular file", path);
  }
  // Checked here so that the error names `path` and not the temporary file.
  const std::filesystem::path directory = std::filesystem::path(path).parent_path() / ".";
  if (access(directory.c_str(), W_OK) != 0) throw_file_error("create", path);
  return fmt::format("{}.{}.draft", path, gettid());
}

}  // namespace temper
