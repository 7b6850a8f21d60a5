#include "fuzz/campaign/file_tree.h"

#include <sys/stat.h>

#include "runtime/base/file.h"

namespace temper::fuzz {
namespace {

// Symbolic links to directories are not followed, because they can form a cycle.
bool is_directory_without_symlink(const std::string& path) {
  struct stat status{};
  return lstat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode);
}

}  // namespace

std::vector<std::string> list_files_recursively(const std::string& root) {
  std::vector<std::string> files;
  std::vector<std::string> directories = {root};
  for (size_t next = 0; next < directories.size(); ++next) {
    const std::string prefix = directories[next] + (directories[next].ends_with('/') ? "" : "/");
    for (const std::string& name : list_directory(prefix)) {
      if (name.starts_with('.')) continue;
      if (is_directory_without_symlink(prefix + name)) directories.push_back(prefix + name);
      if (is_file(prefix + name)) files.push_back(prefix + name);
    }
  }
  return files;
}

}  // namespace temper::fuzz
