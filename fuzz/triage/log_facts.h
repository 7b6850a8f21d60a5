// Extracts from a crash log what it says about the library and the failing operation.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "fuzz/triage/log_devices.h"
#include "runtime/graph/op.h"

namespace temper::fuzz {

// A member is empty if the log does not give it.
struct LogFacts {
  std::string error;    // The line that states the failure.
  std::string library;  // As `--target` names it.
  std::string version;  // Of the library, or of the program that contains it: "Ollama 0.6.5".
  LogDevices devices;
  std::optional<Op> op;
  std::vector<ElementType> types;
  std::vector<Extents> shapes;  // Row-major. A product's m, n and k become [m, k] and [k, n].
};

// `error_position` is in `log.compact`. Without it, the first line that reads like an error is
// used. The op, types and shapes are those nearest to the error, as is the library if `library` is
// empty.
LogFacts extract_log_facts(const LogText& log, std::optional<size_t> error_position,
                           std::string_view library = "");

}  // namespace temper::fuzz
