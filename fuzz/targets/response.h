// An external target's response to a run request.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "fuzz/targets/request.h"

namespace temper::fuzz {

// A node may have several outputs, for example one per GPU.
struct NodeOutput {
  size_t step = 0;
  std::optional<std::vector<std::byte>> bytes;  // Unset if the node was only compiled.
  std::string kernel;
  std::optional<Precision> precision;
  bool is_on_gpu = false;
};

struct RunResponse {
  std::vector<NodeOutput> nodes;
  std::string message;
  std::optional<ErrorCode> error;
  std::optional<int> wait_status;  // The wait status of a process that the target ran the case in.
};

// Parses `text`. Throws `invalid_argument` unless it reports an error or has every output that
// `run` requests. Outputs that have an offset are read from `file`.
RunResponse parse_response(std::string_view text, const Request& request, Run run,
                           const TensorFile& file);

}  // namespace temper::fuzz
