#include "cli/output_path.h"

#include <filesystem>

#include "runtime/base/error.h"
#include "runtime/base/file.h"
#include "runtime/formats/gguf.h"
#include "runtime/store/locate.h"

namespace temper::cli {

namespace fs = std::filesystem;

void check_output_is_not_input(const std::string& output_path,
                               const std::vector<std::string>& input_paths) {
  if (!is_file(output_path)) return;
  for (const std::string& input_path : input_paths) {
    std::error_code error;
    if (fs::equivalent(output_path, input_path == "-" ? "/dev/stdin" : input_path, error)) {
      fail(ErrorCode::invalid_argument,
           "the output '{}' is the same file as the input '{}'; choose another output path",
           output_path, input_path);
    }
  }
}

void check_outputs_are_not_inputs(const std::string& output_directory, std::string_view suffix,
                                  const std::vector<std::string>& input_paths) {
  if (!is_directory(output_directory)) return;
  for (const std::string& name : list_directory(output_directory)) {
    if (!name.ends_with(suffix)) continue;
    check_output_is_not_input(fs::path(output_directory) / name, input_paths);
  }
}

std::vector<std::string> list_model_files(const std::string& model) {
  if (model.starts_with("synthetic:")) return {};
  const fs::path path = locate_model(model);
  std::vector<std::string> paths = {path};
  if (is_directory(path)) {
    // GGUF and NumPy files in a Hugging Face directory are earlier outputs, and are not read.
    for (const std::string& name : list_directory(path)) {
      if (!name.ends_with(".gguf") && !name.ends_with(".npy")) paths.push_back(path / name);
    }
  } else if (const std::optional<PartName> part = PartName::parse(path.filename().string())) {
    for (int64_t number = 1; number <= part->part_count; ++number) {
      paths.push_back(path.parent_path() / part->format_for_part(number));
    }
  }
  return paths;
}

}  // namespace temper::cli
