// The Responses and Messages APIs both return a list of blocks: thinking, text or one tool call.
// They stream each block as events for its start, its deltas and its end.
#pragma once

#include <vector>

#include "runtime/server/call.h"
#include "runtime/server/service.h"

namespace temper::server {

class BlockHandler {
 public:
  virtual ~BlockHandler() = default;

  // Generates the completion for `options_` and `request_`, and finishes the call.
  void run(Service& service);

 protected:
  explicit BlockHandler(Call& call) : call_(call) {}

  // These are called only for a stream. The last three refer to the last of `blocks_`.
  virtual void send_start(size_t prompt_token_count) = 0;
  virtual void send_block_start() = 0;
  // `delta` is text, or the arguments of a call.
  virtual void send_block_delta(std::string_view delta) = 0;
  virtual void send_block_end() = 0;
  virtual void finish_call(const CompletionResult& result) = 0;

  Call& call_;
  RequestOptions options_;
  CompletionRequest request_;
  std::vector<OutputPart> blocks_;

 private:
  void add_part(const OutputPart& part);
};

}  // namespace temper::server
