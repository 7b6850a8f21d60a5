// Recursive directory listing.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace temper::fuzz {

// Returns the paths of all files under `root`, breadth first. Omits hidden names and symbolic links
// to directories.
std::vector<std::string> list_files_recursively(const std::string& root);

inline std::string_view get_file_name(std::string_view path) {
  return path.substr(path.rfind('/') + 1);
}

}  // namespace temper::fuzz
