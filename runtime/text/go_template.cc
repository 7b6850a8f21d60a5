#include "runtime/text/go_template.h"

#include <utility>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/formats/printable.h"
#include "runtime/text/go/chat_values.h"
#include "runtime/text/go/program.h"

namespace temper {
namespace {

using go::Member;
using go::Text;

// Merges consecutive `messages` of the same role, except tool results.
std::vector<ChatMessage> merge_consecutive_messages(std::span<const ChatMessage> messages) {
  std::vector<ChatMessage> merged;
  for (const ChatMessage& message : messages) {
    if (!merged.empty() && merged.back().role == message.role && message.role != "tool") {
      ChatMessage& last = merged.back();
      last.content.append(message.content.empty() && !message.tool_calls.empty() ? "" : "\n\n")
          .append(message.content);
      last.thinking += message.thinking;
      last.tool_calls.insert(last.tool_calls.end(), message.tool_calls.begin(),
                             message.tool_calls.end());
    } else {
      merged.push_back(message);
    }
  }
  return merged;
}

class Renderer {
 public:
  Renderer(const go::Program& program, std::optional<bool> think, std::string_view think_level)
      : program_(program), think_(think), think_level_(think_level) {}

  std::string render_insertion(std::string_view prefix, std::string_view suffix) && {
    run_program({{"Prompt", Text{prefix}}, {"Response", Text{}}, {"Suffix", Text{suffix}}});
    return std::move(output_);
  }

  std::string render_conversation(std::span<const ChatMessage> messages,
                                  std::span<const Tool> tools) && {
    std::string system;
    std::string_view separator;
    for (const ChatMessage& message : messages) {
      if (message.role == "system") {
        system.append(std::exchange(separator, "\n\n")).append(message.content);
      }
    }
    go::ChatValues values;
    run_program({{"Messages", values.convert_messages(messages)},
                 {"Response", Text{}},
                 {"System", Text{system}},
                 {"Tools", values.convert_tools(tools)}});
    return std::move(output_);
  }

  std::string render_turns(std::span<const ChatMessage> messages) && {
    Turn turn;
    for (const ChatMessage& message : messages) {
      const bool is_system = message.role == "system";
      if (message.role == "assistant") {
        turn.response = message.content;
        continue;
      }
      if (!is_system && message.role != "user") {
        fail(ErrorCode::invalid_argument, "the model's template does not support the role '{}'",
             make_printable(message.role));
      }
      if (!turn.prompt.empty() || !turn.response.empty() || (is_system && !turn.system.empty())) {
        run_turn(std::exchange(turn, {}), nullptr);
      }
      (is_system ? turn.system : turn.prompt) = message.content;
    }
    run_turn(turn, program_.response_location);
    return std::move(output_);
  }

 private:
  struct Turn {
    std::string_view system;
    std::string_view prompt;
    std::string_view response;
  };

  void run_turn(const Turn& turn, const char* stop_location) {
    run_program({{"Prompt", Text{turn.prompt}},
                 {"Response", Text{turn.response}},
                 {"System", Text{turn.system}}},
                stop_location);
    if (!program_.field_names.contains("response")) sandbox_.append(output_, turn.response);
  }

  void run_program(std::vector<Member> members, const char* stop_location = nullptr) {
    members.insert(members.end(), {{"IsThinkSet", think_.has_value()},
                                   {"Think", think_.value_or(false)},
                                   {"ThinkLevel", Text{think_level_}}});
    go::run_template(program_, go::Record{&members, true}, stop_location, output_, sandbox_);
  }

  const go::Program& program_;
  std::optional<bool> think_;
  std::string_view think_level_;
  std::string output_;
  jinja::Sandbox sandbox_;
};

}  // namespace

GoTemplate::GoTemplate(std::string_view source) : program_(go::parse_template(source)) {}

bool GoTemplate::uses_field(std::string_view name) const {
  return program_->field_names.contains(name);
}

std::string GoTemplate::render(std::span<const ChatMessage> messages,
                               const ChatOptions& options) const {
  if (!options.template_arguments.empty()) {
    fail(ErrorCode::unsupported, "the model's Go template takes no chat_template_kwargs");
  }
  std::optional<bool> think = options.enable_thinking;
  // Thinking is enabled by default if the template supports it.
  if (!think && uses_field("thinking")) think = true;
  const std::vector<ChatMessage> merged = merge_consecutive_messages(messages);
  Renderer renderer(*program_, think, options.thinking_level);
  return uses_field("messages") ? std::move(renderer).render_conversation(merged, options.tools)
                                : std::move(renderer).render_turns(merged);
}

std::string GoTemplate::render_insertion(std::string_view prefix, std::string_view suffix) const {
  return Renderer(*program_, std::nullopt, "").render_insertion(prefix, suffix);
}

const std::string& GoTemplate::get_source() const { return program_->source; }

}  // namespace temper
