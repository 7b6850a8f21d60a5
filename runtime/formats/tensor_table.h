// Validation shared by GGUF and safetensors: checks the tensor descriptions of a header against the
// size of the file.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/formats/model_file.h"

namespace temper {

// An element type as a file format defines it.
struct StoredType {
  std::string_view name;
  uint64_t block_value_count;
  uint64_t block_bytes;                // 0 if unknown.
  std::optional<ElementType> element;  // Empty if the type is not supported.
};

class TensorTable {
 public:
  enum class ByteOrder { little, big };

  explicit TensorTable(std::string path) : path_(std::move(path)) {}

  // Records a tensor and returns its size in bytes. `shape` is in NumPy's order, and `offset` is
  // relative to the start of the data section.
  uint64_t add_tensor(std::string_view name, const StoredType& type,
                      std::span<const uint64_t> shape, uint64_t offset);

  // Returns the end offset of the last tensor in the data section.
  uint64_t get_data_size() const { return data_bytes_; }

  // Adds all recorded tensors to `model` as views of `file`, whose data section starts at
  // `data_start`. Throws if tensors overlap or exceed the file.
  void add_to_model(const SharedBytes& file, uint64_t data_start, ByteOrder order,
                    ModelFile& model) const;

  // Throws `invalid_model`: "PATH: tensor 'NAME' PROBLEM".
  [[noreturn]] void throw_invalid(std::string_view name, std::string_view problem) const;

 private:
  struct Entry {
    std::string name;
    StoredType type;
    Extents shape;
    uint64_t offset;
    uint64_t bytes;
  };

  void check_byte_ranges(uint64_t file_bytes, uint64_t data_start) const;

  std::string path_;
  std::vector<Entry> entries_;
  uint64_t data_bytes_ = 0;
};

}  // namespace temper
