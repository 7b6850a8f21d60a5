#include "runtime/server/completion_output.h"

#include <fmt/core.h>

#include <random>
#include <utility>

namespace temper::server {

Reply make_delta(const OutputPart& part, std::span<const Logprob> logprobs) {
  Reply delta;
  append_part(part, delta.message);
  delta.logprobs.assign(logprobs.begin(), logprobs.end());
  return delta;
}

void ReplyBuilder::add_logprobs(std::span<const TokenLogprob> logprobs) {
  if (tokenizer_.is_stop_token(logprobs.front().token)) return;
  const auto decode = [&](const TokenLogprob& entry) {
    return Logprob{tokenizer_.decode_token(entry.token), entry.logprob};
  };
  Logprob& chosen = reply_.logprobs.emplace_back(decode(logprobs.front()));
  for (const TokenLogprob& entry : logprobs.subspan(1))
    chosen.alternatives.push_back(decode(entry));
}

void ReplyBuilder::add_parts(std::vector<OutputPart> parts) {
  for (OutputPart& part : parts) {
    if (part.kind == OutputPart::Kind::tool_call) part.call.id = make_random_id("call_");
    append_part(part, reply_.message);
    const size_t first = std::exchange(sent_logprob_count_, reply_.logprobs.size());
    if (sink_.on_part) sink_.on_part(part, std::span(reply_.logprobs).subspan(first));
  }
}

Reply ReplyBuilder::finish() && {
  add_parts(parser_->finish());
  if (sent_logprob_count_ < reply_.logprobs.size()) add_parts({OutputPart()});
  return std::move(reply_);
}

std::string make_random_id(std::string_view prefix) {
  std::random_device random;
  return fmt::format("{}{:08x}{:08x}", prefix, random(), random());
}

}  // namespace temper::server
