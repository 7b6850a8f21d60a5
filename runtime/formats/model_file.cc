#include "runtime/formats/model_file.h"

#include "runtime/base/error.h"
#include "runtime/formats/gguf.h"
#include "runtime/formats/printable.h"
#include "runtime/formats/safetensors.h"

namespace temper {
namespace {

ModelFile open_directory(const std::string& directory) {
  const std::string config_path = directory + "/config.json";
  if (is_file(config_path))
    return {ModelFormat::hugging_face, read_json_metadata(config_path), directory};
  return {ModelFormat::hugging_face, Metadata(config_path), directory};
}

}  // namespace

ModelFile::ModelFile(ModelFormat format, Metadata metadata, std::string directory)
    : format_(format), metadata_(std::move(metadata)), directory_(std::move(directory)) {}

bool ModelFile::has_tensor(std::string_view tensor_name) const {
  return index_by_name_.contains(tensor_name) || has_unsupported_tensor(tensor_name);
}

bool ModelFile::has_unsupported_tensor(std::string_view tensor_name) const {
  return unsupported_tensors_.contains(tensor_name);
}

void ModelFile::check_name_unused(const std::string& tensor_name) const {
  if (has_tensor(tensor_name)) {
    fail(ErrorCode::invalid_model, "{}: there are two tensors named '{}'", get_name(),
         make_printable(tensor_name));
  }
}

void ModelFile::add_tensor(StoredTensor tensor) {
  check_name_unused(tensor.name);
  index_by_name_.emplace(tensor.name, tensors_.size());
  tensors_.push_back(std::move(tensor));
}

void ModelFile::add_unsupported_tensor(std::string tensor_name, std::string type_name,
                                       ByteTensor contents) {
  check_name_unused(tensor_name);
  unsupported_tensors_.emplace(std::move(tensor_name),
                               UnsupportedTensor{std::move(type_name), std::move(contents)});
}

void ModelFile::add_mapped_files(std::span<const SharedBytes> files) {
  mapped_files_.insert(mapped_files_.end(), files.begin(), files.end());
}

const StoredTensor* ModelFile::find_tensor(std::string_view tensor_name) const {
  if (const auto entry = unsupported_tensors_.find(tensor_name);
      entry != unsupported_tensors_.end()) {
    fail(ErrorCode::unsupported,
         "{}: tensor '{}' has the type {}; Temper reads F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, "
         "Q8_0 and Q2_K to Q6_K",
         get_name(), make_printable(tensor_name), make_printable(entry->second.type_name));
  }
  const auto entry = index_by_name_.find(tensor_name);
  return entry == index_by_name_.end() ? nullptr : &tensors_[entry->second];
}

const StoredTensor& ModelFile::get_tensor(std::string_view tensor_name) const {
  const StoredTensor* found = find_tensor(tensor_name);
  if (found == nullptr) {
    fail(ErrorCode::invalid_model, "{}: tensor '{}' is missing", get_name(), tensor_name);
  }
  return *found;
}

const StoredTensor& ModelFile::get_tensor(std::string_view tensor_name,
                                          const Extents& shape) const {
  const StoredTensor& found = get_tensor(tensor_name);
  if (found.type.shape != shape) {
    fail(ErrorCode::invalid_model,
         "{}: tensor '{}' has the shape {}, but the model's keys imply {}", get_name(), tensor_name,
         to_string(found.type.shape), to_string(shape));
  }
  return found;
}

const ByteTensor& ModelFile::get_byte_tensor(std::string_view tensor_name) const {
  const auto entry = unsupported_tensors_.find(tensor_name);
  if (entry == unsupported_tensors_.end() || entry->second.type_name != "U8") {
    fail(ErrorCode::invalid_model, "{}: tensor '{}' {}", get_name(), tensor_name,
         has_tensor(tensor_name) ? "must have the type U8" : "is missing");
  }
  return entry->second.contents;
}

void ModelFile::check_tensor_types_supported() const {
  if (!unsupported_tensors_.empty()) find_tensor(unsupported_tensors_.begin()->first);
}

std::optional<std::string> ModelFile::find_auxiliary_file(std::string_view file) const {
  std::string path = fmt::format("{}/{}", directory_, file);
  if (directory_.empty() || !is_file(path)) return std::nullopt;
  return path;
}

Metadata ModelFile::read_auxiliary_metadata(std::string_view file) const {
  const std::optional<std::string> path = find_auxiliary_file(file);
  return path ? read_json_metadata(*path) : Metadata(fmt::format("{}/{}", get_name(), file));
}

ModelFile open_model_file(const std::string& path) {
  if (!is_directory(path)) return open_gguf(path);
  ModelFile model = open_directory(path);
  if (!model.find_auxiliary_file("config.json")) {
    fail(ErrorCode::invalid_model,
         "{}: the directory has no config.json; for a GGUF model, pass the file's path", path);
  }
  add_safetensors(path, model);
  return model;
}

ModelFile open_model_metadata(const std::string& path) {
  return is_directory(path) ? open_directory(path)
                            : ModelFile(ModelFormat::gguf, read_gguf_metadata(path));
}

}  // namespace temper
