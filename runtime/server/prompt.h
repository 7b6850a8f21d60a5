// Converts a request's messages or text to prompt tokens, truncating them if allowed.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/engine/sampler.h"
#include "runtime/server/model_info.h"
#include "runtime/store/model_settings.h"
#include "runtime/text/output/chat_plan.h"

namespace temper::server {

struct CompletionRequest {
  // The input is exactly one of these three.
  std::vector<ChatMessage> messages;
  std::optional<std::string> raw;  // A text whose control tokens are parsed.
  std::vector<Token> tokens;       // The complete prompt.

  ChatOptions chat;
  // These three are as in ChatRequest.
  ToolChoice tool_choice;
  std::string schema;
  bool requires_thinking = false;
  // If not empty, the completion is the text between the one user message and this.
  std::string suffix;
  std::vector<TokenBias> logit_biases;
  std::optional<size_t> top_logprob_count;  // If set, log probabilities are returned.
  uint64_t seed_offset = 0;                 // Distinguishes the choices of one seeded request.
  // If not empty, these two override the model's settings.
  std::string system;
  std::string go_template;
  std::vector<Token> context_tokens;  // A previous prompt and its completion, without BOS.
};

// The amount of input that truncation removed.
struct Truncation {
  size_t message_count = 0;
  size_t token_count = 0;  // Includes the tokens of the removed messages.
};

struct ContextBudget {
  size_t context_length = 0;
  size_t max_context_length = 0;  // The most that a larger num_ctx could provide.
  bool allow_truncation = false;
  std::optional<size_t> max_output_tokens;  // num_predict
  size_t keep_token_count = 0;              // Leading prompt tokens that truncation preserves.
};

struct Prompt {
  std::vector<Token> tokens;
  Truncation dropped;
  ChatPlan plan;
};

// Returns the prompt tokens for `request`. Unless `budget` allows truncation, a prompt longer than
// the context throws `limit_exceeded`, with the token counts.
//
// Truncation reserves `max_output_tokens` for the completion, up to half of the context, or else a
// quarter of it. It removes the oldest messages and then, if necessary, the tokens after the
// preserved prefix.
Prompt make_prompt(const CompletionRequest& request, ModelSettings settings, const ModelInfo& model,
                   const ContextBudget& budget);

// Returns those of "tools", "thinking" and "insert" that a model with `settings` and `file` has.
std::vector<std::string_view> list_capabilities(const ModelSettings& settings,
                                                const ModelFile& file);

// Throws `limit_exceeded` if `text` has megabytes, and a prefix of it already far exceeds
// `budget.max_context_length`. The time depends on the context length, and not on the text's size.
void reject_oversized_text(std::string_view text, const Tokenizer& tokenizer,
                           const ContextBudget& budget);

}  // namespace temper::server
