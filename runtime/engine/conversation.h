// Truncates a chat so that its prompt fits the context.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "runtime/text/chat_template.h"

namespace temper {

struct FittedChat {
  std::vector<ChatMessage> messages;  // The messages that remain after truncation.
  std::vector<Token> prompt;
};

// Drops the minimum number of oldest exchanges from `messages` so that the prompt has at most
// `max_tokens`. System messages and the last exchange are never dropped, so the returned prompt may
// still be longer.
FittedChat fit_chat(const ChatTemplate& chat_template, const Tokenizer& tokenizer,
                    std::span<const ChatMessage> messages, size_t max_tokens,
                    // Many templates reject a chat that does not begin with a user message.
                    const ChatOptions& options = {});

}  // namespace temper
