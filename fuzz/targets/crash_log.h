// Parses the stderr of a crashed program.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace temper::fuzz {

// Converts the lines of glibc's backtrace_symbols() in `log`, "PROGRAM(+0x1234)[0x...]", to the
// sanitizers' format, "#0 0x1234 in FUNCTION". Returns `log` unchanged if addr2line is unavailable.
std::string symbolize(std::string_view log, const std::string& program);

// Returns the innermost function names of the first stack trace in `log`, without parameters.
// Frames of the standard library, the sanitizers and the signal handler are omitted.
std::vector<std::string> extract_top_frames(std::string_view log);

// Returns the line of `log` that states the cause: an assertion or a sanitizer report, or else the
// last line before the stack trace.
std::string extract_fatal_line(std::string_view log);

// Returns the suffix of `line` from the word that marks an assertion, as in "a.c:7: int f():
// Assertion `fits' failed.". Returns an empty string if there is none.
std::string_view find_assertion(std::string_view line);

}  // namespace temper::fuzz
