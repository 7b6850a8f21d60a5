#include "runtime/store/model_settings.h"

#include "runtime/text/go_template.h"
#include "runtime/text/unicode.h"

namespace temper {

std::vector<ChatMessage> build_full_chat(const ModelSettings& settings,
                                         std::span<const ChatMessage> messages) {
  std::vector<ChatMessage> chat;
  if (!messages.empty() && messages.front().role == "system") {
    chat.push_back(messages.front());
    messages = messages.subspan(1);
  } else if (!settings.system.empty()) {
    chat.push_back({"system", settings.system});
  }
  chat.insert(chat.end(), settings.messages.begin(), settings.messages.end());
  chat.insert(chat.end(), messages.begin(), messages.end());
  return chat;
}

std::optional<ChatTemplate> load_chat_template(const ModelSettings& settings, const ModelFile& file,
                                               const Tokenizer& tokenizer) {
  return load_chat_template(settings, file, tokenizer.get_special_tokens().named_tokens);
}

std::optional<ChatTemplate> load_chat_template(const ModelSettings& settings, const ModelFile& file,
                                               const NamedTokens& named_tokens) {
  const bool is_placeholder =
      unicode::trim_end(unicode::trim_start(settings.go_template)) == "{{ .Prompt }}";
  if (settings.go_template.empty() || (is_placeholder && find_chat_template(file))) {
    return load_chat_template(file, named_tokens);
  }
  return ChatTemplate(GoTemplate(settings.go_template));
}

}  // namespace temper
