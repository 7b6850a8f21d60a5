// Prepares one turn of a chat: what the template renders, and the format of the model's reply.
#pragma once

#include <string>
#include <vector>

#include "runtime/text/output/output_format.h"

namespace temper {

struct ChatRequest {
  std::vector<ChatMessage> messages;
  ChatOptions options;
  ToolChoice tool_choice;
  std::string schema;  // A JSON Schema for the content, or empty.
  // If set, a model without thinking is an error. Otherwise the thinking options do not affect it.
  bool requires_thinking = false;
};

struct ChatPlan {
  std::vector<ChatMessage> messages;
  ChatOptions options;
  OutputFormat format;
  std::string grammar;                // Empty if nothing is constrained.
  std::vector<Token> visible_tokens;  // The control tokens that the output parser reads.
};

// `chat_template` is null for a prompt without one. Throws `unsupported` if the template lacks a
// feature that `request` needs, and as make_output_grammar() does.
ChatPlan plan_chat(ChatRequest request, const ChatTemplate* chat_template,
                   const Tokenizer& tokenizer);

// Sets the thinking options for `level`: "none", or an effort from "minimal" to "max".
void set_thinking_level(std::string_view level, ChatOptions& options);

}  // namespace temper
