// The messages between the server and a runner process. Both run the same binary, so values are
// sent in their in-memory representation.
//
//   server                 runner
//   EstimateMemory         Footprint     any number of times; reads no weights
//   Load                   Ready
//   Generate, Cancel       Text..., Finished     for many jobs at once
//   Embed, Cancel          Finished
//                          Heartbeat     after a step with no other output
//                          Fatal         at any time, as the final message
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "runtime/engine/embeddings.h"
#include "runtime/engine/engine.h"
#include "runtime/engine/logprobs.h"
#include "runtime/server/net/socket.h"

namespace temper::server {

using JobId = uint64_t;

// The model that a runner loads, and its load options.
struct LoadSpec {
  std::string name;          // The model's name in the store.
  std::string weights_path;  // Models with the same weights file share a runner.
  // The runner reduces these two if they do not fit in memory.
  int64_t context_length = ModelOptions::kDefaultContextLength;
  int64_t sequence_count = 1;
  std::optional<int64_t> gpu_layers;
  ElementType cache_type = ElementType::f16;
  std::string pre_tokenizer;  // For a vocabulary that names none. May be empty.

  bool operator==(const LoadSpec&) const = default;
};

// The host memory that a new runner may use.
struct HostBudget {
  uint64_t max_bytes = 0;   // If all other runners are evicted.
  uint64_t free_bytes = 0;  // Beside the other runners.
};

struct EstimateMemory {
  LoadSpec spec;
  HostBudget budget;
};

// The memory that a load needs, from a dry run of the planner with the currently free GPU memory.
struct Footprint {
  uint64_t host_bytes = 0;
  uint64_t gpu_bytes = 0;
  // True if a layer is placed on the CPU only because the GPUs are full.
  bool needs_more_gpu_memory = false;
};

struct Load {};

struct Ready {
  int64_t context_length = 0;
  int64_t sequence_count = 1;
};

struct Generate {
  JobId id = 0;
  std::vector<Token> prompt;
  SamplingOptions sampling;
  std::optional<uint64_t> max_tokens;
  std::vector<std::string> stop_strings;
  Constraints constraints;
  std::optional<size_t> top_logprob_count;  // If set, each token's log probability is sent.
};

struct Embed {
  JobId id = 0;
  std::vector<std::vector<Token>> texts;
};

struct Cancel {
  JobId id = 0;
};

// Has either text, or the result of compute_logprobs() for one token.
struct Text {
  JobId id = 0;
  std::string text;
  std::vector<TokenLogprob> logprobs = {};
};

struct Finished {
  JobId id = 0;
  Ending ending;
  std::vector<Embedding> embeddings;
};

struct Heartbeat {};

struct Fatal {
  std::optional<Error> error;
};

using Message = std::variant<EstimateMemory, Footprint, Load, Ready, Generate, Embed, Cancel, Text,
                             Finished, Heartbeat, Fatal>;

// Serializes `message`. Messages are self-delimiting, so several can be concatenated and sent at
// once.
std::string encode_message(Message message);
// Returns the next message, or nullopt if the peer closed or `deadline` passed. Throws `internal`
// for a malformed message.
std::optional<Message> receive_message(const Socket& socket, Clock::time_point deadline = kNever);

}  // namespace temper::server
