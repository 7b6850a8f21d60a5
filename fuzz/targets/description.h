// An external target's self-description: what it supports, and its precision contract.
// docs/protocol.md documents the keys.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "fuzz/generate/generate.h"
#include "fuzz/trace/contract.h"

namespace temper::fuzz {

inline constexpr uint64_t kProtocolVersion = 1;

struct Description {
  std::string name;
  std::string version;
  std::vector<std::string> files;  // Loaded after the description is sent; they count as its code.
  Features supported;
  size_t max_rank = kMaxRank;
  bool has_cpu = true;

  // For kernel libraries: each supported node is sent separately, with inputs computed by the
  // reference.
  bool accepts_single_nodes = false;
  bool can_export = false;
  bool traces_models = false;       // It can run a model file for `verify`.
  bool uses_shared_memory = false;  // Tensors are in a TensorFile, not in hexadecimal.
  bool can_restart = false;         // It discards its own state faster than it can be started.
  Contract contract;

  // Restricts `generator` to cases that this target supports. Throws `unsupported` if it declares
  // an op that cannot be generated.
  void restrict_generator(GeneratorOptions& generator) const;
};

// Parses the JSON `text`. Throws `invalid_argument`, naming the invalid key.
Description parse_description(std::string_view text);

}  // namespace temper::fuzz
