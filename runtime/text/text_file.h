// Reads a text file that a user saved or piped in.
#pragma once

#include <cstdint>
#include <string>

#include "runtime/base/units.h"

namespace temper {

inline constexpr uint64_t kMaxTextFileBytes = 256 * kMiB;

// Returns the text at `path` ("-" for standard input) as UTF-8, without a byte order mark and with
// CRLF converted to LF. Anything but UTF-8, or UTF-16 with a byte order mark, throws
// `invalid_argument` with the line number.
std::string read_text(const std::string& path, uint64_t max_bytes = kMaxTextFileBytes);

// Like read_text(), but accepts any bytes. For logs.
std::string read_unchecked_text(const std::string& path, uint64_t max_bytes = kMaxTextFileBytes);

}  // namespace temper
