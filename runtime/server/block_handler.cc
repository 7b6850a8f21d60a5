#include "runtime/server/block_handler.h"

namespace temper::server {

void BlockHandler::run(Service& service) {
  CompletionSink sink{
      .on_part = [&](const OutputPart& part, std::span<const Logprob>) { add_part(part); }};
  if (call_.is_streaming()) sink.on_start = [&](size_t token_count) { send_start(token_count); };
  const CompletionResult result =
      service.generate_completion(options_, request_, call_.get_cancel_token(), sink);
  if (call_.is_streaming() && !blocks_.empty()) send_block_end();
  finish_call(result);
}

void BlockHandler::add_part(const OutputPart& part) {
  const bool is_call = part.kind == OutputPart::Kind::tool_call;
  if (is_call || blocks_.empty() || blocks_.back().kind != part.kind) {
    if (call_.is_streaming() && !blocks_.empty()) send_block_end();
    blocks_.push_back({.kind = part.kind, .call = part.call});
    if (call_.is_streaming()) send_block_start();
  }
  blocks_.back().text += part.text;
  if (call_.is_streaming()) send_block_delta(is_call ? part.call.arguments : part.text);
}

}  // namespace temper::server
