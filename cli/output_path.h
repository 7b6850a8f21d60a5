// Keeps a command from overwriting its own input.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace temper::cli {

// Throws `invalid_argument` if `output_path` is the same file as one of `input_paths`, also through
// a symbolic or hard link. The input path "-" is stdin.
void check_output_is_not_input(const std::string& output_path,
                               const std::vector<std::string>& input_paths);

// The same for each existing file in `output_directory` whose name ends with `suffix`.
void check_outputs_are_not_inputs(const std::string& output_directory, std::string_view suffix,
                                  const std::vector<std::string>& input_paths);

// Returns the paths of the files from which the MODEL argument `model` may be read.
std::vector<std::string> list_model_files(const std::string& model);

}  // namespace temper::cli
