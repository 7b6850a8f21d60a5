// Identifies the code that a target runs, so that a campaign notices when it has changed.
#pragma once

#include <sys/types.h>

#include <set>
#include <span>
#include <string>
#include <string_view>

namespace temper::fuzz {

// Returns the files with code that the processes `process_ids` use: those mapped as executable,
// those named on a command line, and the modules in the directory of a Python script.
std::set<std::string> find_code_files(std::span<const pid_t> process_ids);

// Returns 32 hexadecimal digits that depend on `text` and on the contents of the files `paths`, but
// not on their names. A file that cannot be read counts as empty.
std::string compute_content_hash(std::string_view text, const std::set<std::string>& paths);

}  // namespace temper::fuzz
