// How a model marks thinking and tool calls in its output. A chat template shows this, because it
// must write earlier turns as the model would have.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/text/chat_template.h"

namespace temper {

// Arguments as a list of tagged parameters, as Qwen3-Coder writes them:
//   (begin KEY after_key VALUE end)*
// A string value is raw text, and any other is JSON.
struct ParameterSyntax {
  std::string begin;
  std::string after_key;
  std::string end;
};

//   opening NAME after_name ARGUMENTS (separator NAME after_name ARGUMENTS)* closing
// Whitespace in these texts is optional.
struct CallSyntax {
  // Returns the tag, such as "<tool_call>", that the opening starts with. It may be empty.
  std::string get_tag() const;
  // Returns the texts that start a call of `tool` within free text. Without a tag they include the
  // tool's name, so that other JSON remains content.
  std::vector<std::string> get_triggers(const std::string& tool_name) const;

  std::vector<std::string> openings;  // Alternatives. The first is the template's.
  std::string after_name;
  std::optional<ParameterSyntax> parameters;  // If unset, the arguments are a JSON object.
  std::optional<std::string> separator;       // If unset, a turn has only one call.
  std::string closing;
};

// gpt-oss's format, in which a turn is several messages:
//   HEADER <|message|> BODY (<|end|> <|start|>assistant HEADER <|message|> BODY)*
// A header has a channel, and for a tool call a recipient.
namespace harmony {
inline constexpr std::string_view kStart = "<|start|>assistant";
inline constexpr std::string_view kChannel = "<|channel|>";
inline constexpr std::string_view kMessage = "<|message|>";
inline constexpr std::string_view kEnd = "<|end|>";
inline constexpr std::string_view kConstrain = "<|constrain|>";
inline constexpr std::string_view kRecipient = "to=functions.";
inline constexpr std::string_view kThinkingChannel = "<|channel|>analysis";
}  // namespace harmony

struct OutputSyntax {
  bool supports_thinking() const { return is_harmony || !thinking_end.empty(); }
  bool supports_tools() const { return renders_tools && (is_harmony || calls); }

  bool is_harmony = false;  // If set, the next three are empty.
  std::string thinking_begin;
  std::string thinking_end;
  std::optional<CallSyntax> calls;
  bool renders_tools = false;
  bool needs_short_ids = false;  // Mistral's templates accept only ids of nine characters.
};

// Renders probe conversations with `chat_template`, and infers the syntax from the results. A
// feature whose probe fails is absent. `stop_texts` are the texts of the model's stop tokens.
OutputSyntax infer_output_syntax(const ChatTemplate& chat_template,
                                 std::span<const std::string> stop_texts);

}  // namespace temper
