// The settings that a Modelfile adds to a model's weights, and their effect on a prompt.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/store/parameters.h"
#include "runtime/text/chat_template.h"

namespace temper {

struct ModelSettings {
  std::string go_template;  // If empty, the Jinja template in the weights file is used.
  std::string system;
  std::vector<ChatMessage> messages;  // Prepended to every chat.
  Parameters parameters;
  std::vector<std::string> licenses;
};

// Returns the system message of `settings` (unless `messages` starts with its own), then
// `settings.messages`, then `messages`.
std::vector<ChatMessage> build_full_chat(const ModelSettings& settings,
                                         std::span<const ChatMessage> messages);

// Returns the Go template of `settings`, or else the Jinja template of `file`, or nullopt. The
// Jinja template also replaces `{{ .Prompt }}`, which Ollama exports for a model without a Go
// template.
std::optional<ChatTemplate> load_chat_template(const ModelSettings& settings, const ModelFile& file,
                                               const Tokenizer& tokenizer);
std::optional<ChatTemplate> load_chat_template(const ModelSettings& settings, const ModelFile& file,
                                               const NamedTokens& named_tokens);

}  // namespace temper
