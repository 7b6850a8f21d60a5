#include "runtime/engine/conversation.h"

#include <algorithm>

namespace temper {

FittedChat fit_chat(const ChatTemplate& chat_template, const Tokenizer& tokenizer,
                    std::span<const ChatMessage> messages, size_t max_tokens,
                    const ChatOptions& options) {
  const auto encode_from = [&](size_t start) {
    FittedChat chat;
    for (size_t index = 0; index < messages.size(); ++index) {
      if (index >= start || messages[index].role == "system") {
        chat.messages.push_back(messages[index]);
      }
    }
    chat.prompt = chat_template.encode(tokenizer, chat.messages, options);
    return chat;
  };
  FittedChat full_chat = encode_from(0);
  // Many templates reject a chat that does not begin with the user.
  std::vector<size_t> starts;
  for (size_t index = 0; index < messages.size(); ++index) {
    if (messages[index].role == "user") starts.push_back(index);
  }
  if (full_chat.prompt.size() <= max_tokens || starts.empty()) return full_chat;
  const auto is_too_long = [&](size_t start) {
    return encode_from(start).prompt.size() > max_tokens;
  };
  return encode_from(*std::partition_point(starts.begin(), starts.end() - 1, is_too_long));
}

}  // namespace temper
