// Turns the text and log probabilities that a runner sends into the parts of a reply.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/engine/logprobs.h"
#include "runtime/text/output/output_parser.h"

namespace temper::server {

struct Logprob {
  std::string bytes;  // Of the token.
  float logprob = 0;
  std::vector<Logprob> alternatives = {};
};

// Receives a completion while it is generated. Either function may be empty.
struct CompletionSink {
  // Called once the request has a runner.
  std::function<void(size_t prompt_token_count)> on_start;
  // `logprobs` are those of the tokens since the previous part. The last part may have only them.
  std::function<void(const OutputPart& part, std::span<const Logprob> logprobs)> on_part;
};

struct Reply {
  ChatMessage message{"assistant"};
  std::vector<Logprob> logprobs;
};

// Returns the arguments of CompletionSink::on_part as a Reply.
Reply make_delta(const OutputPart& part, std::span<const Logprob> logprobs);

// Its arguments must outlive it.
class ReplyBuilder {
 public:
  ReplyBuilder(const OutputFormat& format, const Tokenizer& tokenizer, const CompletionSink& sink)
      : parser_(OutputParser::create(format)), tokenizer_(tokenizer), sink_(sink) {}

  void add_text(std::string_view text) { add_parts(parser_->push(text)); }
  // `logprobs` is a result of compute_logprobs().
  void add_logprobs(std::span<const TokenLogprob> logprobs);
  Reply finish() &&;

 private:
  void add_parts(std::vector<OutputPart> parts);

  std::unique_ptr<OutputParser> parser_;
  const Tokenizer& tokenizer_;
  const CompletionSink& sink_;
  Reply reply_;
  size_t sent_logprob_count_ = 0;
};

// Returns `prefix` followed by random letters and digits.
std::string make_random_id(std::string_view prefix);

}  // namespace temper::server
