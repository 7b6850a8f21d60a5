// Reads and writes GGUF files of versions 2 and 3, single or split, in either byte order.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "runtime/formats/model_file.h"

namespace temper {

// Opens the model at `path`. The other parts of a split model are found by name in the same
// directory.
ModelFile open_gguf(const std::string& path);
// Opens a split model from `paths`, which may have any names and any order.
ModelFile open_gguf_parts(std::span<const std::string> paths);
// Returns the metadata of the model at `path` without reading its tensor table.
Metadata read_gguf_metadata(const std::string& path);

// Atomically writes `model` to `path` as one little-endian file of version 3, with at most one
// tensor in memory. Calls `before_tensor` before each tensor, and `on_write` with every byte range
// written, in order.
void write_gguf(const std::string& path, const ModelFile& model,
                const std::function<void(const StoredTensor&)>& before_tensor = {},
                const std::function<void(std::string_view)>& on_write = {});
// Returns the size in bytes of the file that write_gguf() would write. Reads no tensor data.
uint64_t compute_gguf_size(const ModelFile& model);

// The file name of one part of a split model: STEM-00002-of-00003.gguf.
struct PartName {
  std::string stem;
  int64_t number;  // One-based.
  int64_t part_count;

  // Returns nullopt if `name` does not have that form.
  static std::optional<PartName> parse(std::string_view name);
  // Returns the file name of part `part_number` of the same model.
  std::string format_for_part(int64_t part_number) const;
};

}  // namespace temper
