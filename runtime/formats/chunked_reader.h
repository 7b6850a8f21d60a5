// A StoredTensor::read function for a computed tensor. write_gguf() writes each chunk as it is
// produced, so the full tensor is never in memory.
#pragma once

#include <cstddef>
#include <functional>
#include <string_view>
#include <vector>

#include "runtime/base/file.h"

namespace temper {

struct ChunkedReader {
  using Sink = std::function<void(std::string_view chunk)>;

  size_t size_bytes;
  // Calls the sink with each chunk in order. A chunk is valid only during that call.
  std::function<void(const Sink&)> produce_chunks;

  SharedBytes operator()() const {
    std::vector<char> buffer;
    buffer.reserve(size_bytes);
    produce_chunks(
        [&](std::string_view chunk) { buffer.insert(buffer.end(), chunk.begin(), chunk.end()); });
    return SharedBytes::from_container(std::move(buffer));
  }
};

}  // namespace temper
