// Shared memory through which tensors travel to and from an external target, as bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fuzz/targets/descriptor.h"

namespace temper::fuzz {

// An in-memory file. It has no name in any directory, so nothing remains if this process is killed.
class TensorFile {
 public:
  TensorFile();

  // Returns the path by which other processes of this user open the file.
  const std::string& get_path() const { return path_; }

  // Replaces the contents with `size` zero bytes.
  void reset(uint64_t size) const;
  void write(uint64_t offset, std::span<const std::byte> bytes) const;
  // Returns nullopt if the file ends before `offset` + `size`.
  std::optional<std::vector<std::byte>> read(uint64_t offset, uint64_t size) const;

 private:
  Descriptor descriptor_;
  std::string path_;
};

}  // namespace temper::fuzz
