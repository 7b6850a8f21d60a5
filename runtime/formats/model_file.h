// A uniform view of a model's metadata and tensors: a GGUF file, a Hugging Face directory, or a
// model built in memory. Once built it is immutable, and concurrent reads are safe.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/base/file.h"
#include "runtime/formats/metadata.h"
#include "runtime/graph/tensor.h"

namespace temper {

// The convention that the model's keys, tensor names and weight layouts follow.
enum class ModelFormat { gguf, hugging_face };

struct StoredTensor {
  std::string name;
  TensorType type;  // Valid, and in NumPy's order: a matrix is [rows, columns].
  // Returns the tensor's data, aligned for the element type. Data from a file is memory-mapped and
  // outlives the ModelFile; its pages are released when the last copy of the result is destroyed.
  // Retain the result to use a tensor in place, and drop it once the tensor is packed or uploaded.
  std::function<SharedBytes()> read;
};

// A tensor of uninterpreted bytes, such as the codes of a quantized Hugging Face model.
struct ByteTensor {
  Extents shape;
  SharedBytes bytes;
};

class ModelFile {
 public:
  // The source of `metadata` names the model in error messages. `directory` is set for a Hugging
  // Face directory.
  ModelFile(ModelFormat format, Metadata metadata, std::string directory = "");

  // Throws `invalid_model` if the model already has a tensor of that name.
  void add_tensor(StoredTensor tensor);
  // Registers a tensor with an unsupported element type. Only accessing it is an error.
  // `contents` is for get_byte_tensor().
  void add_unsupported_tensor(std::string tensor_name, std::string type_name,
                              ByteTensor contents = {});

  // Returns the path of the file or directory, for error messages.
  const std::string& get_name() const {
    return directory_.empty() ? metadata_.get_source() : directory_;
  }
  ModelFormat get_format() const { return format_; }
  // Returns the keys of the GGUF file, or those of config.json.
  const Metadata& get_metadata() const { return metadata_; }
  // For changes before the model is shared between threads.
  Metadata& get_mutable_metadata() { return metadata_; }

  // Returns the tensors in file order, excluding those with unsupported types.
  std::span<const StoredTensor> get_tensors() const { return tensors_; }
  // Also true for a tensor with an unsupported type.
  bool has_tensor(std::string_view tensor_name) const;
  bool has_unsupported_tensor(std::string_view tensor_name) const;
  // Returns null if the tensor is missing. Throws `unsupported` if its element type is not
  // supported.
  const StoredTensor* find_tensor(std::string_view tensor_name) const;
  // Throws `invalid_model` if the tensor is missing or does not have the expected `shape`.
  const StoredTensor& get_tensor(std::string_view tensor_name) const;
  const StoredTensor& get_tensor(std::string_view tensor_name, const Extents& shape) const;
  // Throws `invalid_model` unless the model has a tensor of that name with the type U8.
  const ByteTensor& get_byte_tensor(std::string_view tensor_name) const;
  // Throws `unsupported` if any tensor has an unsupported element type.
  void check_tensor_types_supported() const;

  // The mapped files that the tensors are read from. Pass each to check_file_unchanged() before
  // using a result. A model that is derived from another adds that one's files.
  std::span<const SharedBytes> get_mapped_files() const { return mapped_files_; }
  void add_mapped_files(std::span<const SharedBytes> files);

  // Returns the path of `file` (such as "tokenizer.json") in the model's directory, or nullopt if
  // it does not exist.
  std::optional<std::string> find_auxiliary_file(std::string_view file) const;
  // Reads the JSON `file` (such as "1_Pooling/config.json") in the model's directory. The result is
  // empty if it does not exist.
  Metadata read_auxiliary_metadata(std::string_view file) const;

 private:
  struct UnsupportedTensor {
    std::string type_name;
    ByteTensor contents;
  };

  void check_name_unused(const std::string& tensor_name) const;

  ModelFormat format_;
  Metadata metadata_;
  std::string directory_;
  std::vector<StoredTensor> tensors_;
  std::vector<SharedBytes> mapped_files_;
  std::map<std::string, size_t, std::less<>> index_by_name_;
  std::map<std::string, UnsupportedTensor, std::less<>> unsupported_tensors_;
};

// Opens a GGUF file (any one part, if it is split) or a Hugging Face directory, and validates its
// structure. A truncated, corrupted or inconsistent model throws `invalid_model`, naming the key or
// tensor.
ModelFile open_model_file(const std::string& path);

// Like open_model_file(), but neither validates nor adds tensors. Sufficient for load_tokenizer().
ModelFile open_model_metadata(const std::string& path);

}  // namespace temper
