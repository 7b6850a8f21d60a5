// A model's chat template, in Jinja or Go template syntax. It is rendered in a sandbox that limits
// time, size and nesting.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/formats/model_file.h"
#include "runtime/text/chat.h"
#include "runtime/text/tokenizer.h"

namespace temper {

namespace jinja {
class Template;
}
class GoTemplate;

// Immutable and thread-safe.
class ChatTemplate {
 public:
  // Parses the Jinja `source`; a syntax error throws `invalid_model`. `bos` and `eos` are the texts
  // of those tokens.
  ChatTemplate(std::string_view source, std::string bos, std::string eos);
  // The same, with a template variable for each of `named_tokens`.
  ChatTemplate(std::string_view source, NamedTokens named_tokens);
  explicit ChatTemplate(const GoTemplate& go_template);

  // Returns the prompt for `messages`. Throws `invalid_argument` if the template rejects them, and
  // `limit_exceeded` if it exceeds a sandbox limit.
  std::string render(std::span<const ChatMessage> messages, const ChatOptions& options = {}) const;

  // Renders and tokenizes `messages`. Control tokens written by the template are parsed, and those
  // inside a message or a tool are encoded as text. BOS is added, unless the template wrote it,
  // according to SpecialTokens::add_bos_to_chat for a Jinja template and SpecialTokens::add_bos for
  // a Go template.
  std::vector<Token> encode(const Tokenizer& tokenizer, std::span<const ChatMessage> messages,
                            const ChatOptions& options = {}) const;

  // Returns whether the template's source has `text`.
  bool contains_text(std::string_view text) const {
    return source_.find(text) != std::string::npos;
  }
  // Returns the Go template, or null for a Jinja template.
  const GoTemplate* get_go_template() const { return go_template_.get(); }

 private:
  std::string render_continuation(std::span<const ChatMessage> messages,
                                  const ChatOptions& options) const;
  std::string render_jinja(std::span<const ChatMessage> messages, const ChatOptions& options) const;

  // Exactly one of the two templates is set.
  std::shared_ptr<const jinja::Template> jinja_template_;
  std::shared_ptr<const GoTemplate> go_template_;
  NamedTokens named_tokens_;
  std::string source_;
};

// Return the source of the chat template of `model`, and the parsed template; nullopt if it has
// none.
std::optional<std::string> find_chat_template(const ModelFile& model);
std::optional<ChatTemplate> load_chat_template(const ModelFile& model, const Tokenizer& tokenizer);
std::optional<ChatTemplate> load_chat_template(const ModelFile& model,
                                               const NamedTokens& named_tokens);

}  // namespace temper
