// Finds case files to replay, and formats their results.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fuzz/check/result.h"

namespace temper::fuzz {

// Expands each directory in `paths` recursively, following links, to its *.json files (in any
// letter case) and its files without an extension (libFuzzer artifacts). Calls `on_ignored` with
// each other path that no campaign wrote. Throws `not_found` for a directory that has no case file.
std::vector<std::string> find_case_files(
    std::span<const std::string> paths,
    const std::function<void(const std::string& path)>& on_ignored = [](const std::string&) {});

// Returns the error of a graph of `test_case` that is invalid and is not expected to be rejected,
// or nullopt if there is none.
std::optional<std::string> explain_malformed_case(const Case& test_case);

std::string to_json(const Result& result, const std::string& path);
std::string to_text(const Result& result, const std::string& path, const Case& test_case);

}  // namespace temper::fuzz
