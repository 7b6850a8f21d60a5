// For tests: the mock runtime of fuzz/targets/mock/, whose flags select defects and a description.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "fuzz/targets/external_target.h"
#include "runtime/base/file.h"

namespace temper::fuzz {

inline std::unique_ptr<Target> open_mock_target(std::vector<std::string> flags = {},
                                                Seconds timeout = Seconds{60}) {
  flags.insert(flags.begin(), TEMPER_MOCK_TARGET);
  return open_external_target("mock", std::move(flags), {timeout, 4 * kGiB});
}

// Writes a program for `--target` to `path`, which runs the mock with the shell words `flags`.
inline void write_mock_target(const std::string& path, const std::string& flags) {
  write_file_atomically(path, "#!/bin/sh\nexec '" TEMPER_MOCK_TARGET "' " + flags + '\n');
  std::filesystem::permissions(path, std::filesystem::perms::owner_all);
}

}  // namespace temper::fuzz
