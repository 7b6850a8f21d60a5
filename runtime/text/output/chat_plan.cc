#include "runtime/text/output/chat_plan.h"

#include <algorithm>
#include <deque>
#include <set>

#include "runtime/base/error.h"
#include "runtime/formats/printable.h"
#include "runtime/text/unicode.h"

namespace temper {
namespace {

using Start = OutputFormat::Start;

void check_tools(const ChatRequest& request) {
  std::set<std::string_view> names;
  for (const Tool& tool : request.options.tools) {
    const auto is_markup = [](char byte) {
      return static_cast<uint8_t>(byte) < ' ' ||
             std::string_view("\"\\<>{}[]").find(byte) != std::string::npos;
    };
    if (tool.name.empty() || tool.name.front() == ' ' ||
        std::ranges::any_of(tool.name, is_markup)) {
      fail(ErrorCode::invalid_argument,
           "the tool name '{}' is empty, or has a quote, a bracket or a control character",
           make_printable(tool.name));
    }
    if (!names.insert(tool.name).second) {
      fail(ErrorCode::invalid_argument, "two tools are named '{}'", make_printable(tool.name));
    }
  }
  for (const std::string& name : request.tool_choice.names) {
    if (!names.contains(name)) {
      fail(ErrorCode::invalid_argument, "tool_choice names '{}', which is not in tools",
           make_printable(name));
    }
  }
  if (request.tool_choice.mode == ToolChoice::Mode::required && names.empty()) {
    fail(ErrorCode::invalid_argument, "tool_choice requires a call, but there are no tools");
  }
}

void check_support(const ChatRequest& request, const OutputSyntax& syntax) {
  const auto uses_tools = [](const ChatMessage& message) {
    return message.role == "tool" || !message.tool_calls.empty();
  };
  if (!syntax.supports_tools() &&
      (!request.options.tools.empty() || std::ranges::any_of(request.messages, uses_tools))) {
    fail(ErrorCode::unsupported,
         "the model does not support tools: its template does not show both their definitions and "
         "their calls, with JSON or tagged arguments");
  }
  if (request.requires_thinking && !syntax.supports_thinking()) {
    fail(ErrorCode::unsupported, "the model does not support thinking");
  }
  for (const ChatMessage& message : request.messages) {
    if (!message.images.empty()) fail(ErrorCode::unsupported, "Temper does not support images");
  }
}

// Gives each call an id, and each result the id and name of its call. A result is matched by id,
// then by name, and then by order.
void link_tool_results(std::vector<ChatMessage>& messages, bool needs_short_ids) {
  std::deque<std::pair<std::string, const ToolCall*>> pending;  // With the id that the client gave.
  size_t call_count = 0;
  for (ChatMessage& message : messages) {
    if (message.role == "assistant") pending.clear();
    for (ToolCall& call : message.tool_calls) {
      pending.emplace_back(call.id, &call);
      if (call.id.empty() || needs_short_ids)
        call.id = fmt::format("call{:05}", call_count++ % 100'000);
    }
    if (message.role != "tool" || pending.empty()) continue;
    const auto call = std::ranges::max_element(pending, {}, [&](const auto& entry) {
      return std::pair(!entry.first.empty() && entry.first == message.tool_call_id,
                       entry.second->name == message.tool_name);
    });
    message.tool_call_id = call->second->id;
    if (message.tool_name.empty()) message.tool_name = call->second->name;
    pending.erase(call);
  }
}

// Rewrites parallel calls as one turn for each, for a template that shows only one call a turn.
std::vector<ChatMessage> serialize_parallel_calls(std::vector<ChatMessage> messages) {
  std::vector<ChatMessage> result;
  std::vector<ToolCall> deferred;
  const auto add_calls = [&](const auto& predicate) {
    for (const ToolCall& call : deferred) {
      if (predicate(call)) result.push_back({.role = "assistant", .tool_calls = {call}});
    }
    std::erase_if(deferred, predicate);
  };
  for (ChatMessage& message : messages) {
    add_calls([&](const ToolCall& call) {
      return message.role != "tool" || call.id == message.tool_call_id;
    });
    if (message.tool_calls.size() > 1) {
      // The message keeps the call whose result comes first.
      const ChatMessage* next = &message == &messages.back() ? &message : &message + 1;
      deferred = std::exchange(message.tool_calls, {});
      auto first = std::ranges::find(deferred, next->tool_call_id, &ToolCall::id);
      if (first == deferred.end()) first = deferred.begin();
      message.tool_calls = {*first};
      deferred.erase(first);
    }
    result.push_back(std::move(message));
  }
  add_calls([](const ToolCall&) { return true; });
  return result;
}

// Moves thoughts that a client left in the content of earlier turns to `thinking`, where the
// template decides whether to show them.
void extract_earlier_thoughts(std::span<ChatMessage> messages, const OutputSyntax& syntax) {
  while (!messages.empty() && messages.back().role != "user")
    messages = messages.first(messages.size() - 1);
  for (ChatMessage& message : messages) {
    const std::string_view content = unicode::trim_start(message.content);
    const size_t begin_size = syntax.thinking_begin.size();
    const size_t end = content.find(syntax.thinking_end, begin_size);
    if (message.role != "assistant" || !content.starts_with(syntax.thinking_begin) ||
        end == std::string::npos)
      continue;
    message.thinking =
        unicode::trim_end(unicode::trim_start(content.substr(begin_size, end - begin_size)));
    message.content =
        std::string(unicode::trim_start(content.substr(end + syntax.thinking_end.size())));
  }
}

std::vector<ChatMessage> normalize_history(std::vector<ChatMessage> messages,
                                           const OutputSyntax& syntax) {
  link_tool_results(messages, syntax.needs_short_ids);
  if (!syntax.thinking_end.empty()) extract_earlier_thoughts(messages, syntax);
  for (ChatMessage& message : messages) {
    // Harmony templates have one text before a call.
    if (syntax.is_harmony && !message.tool_calls.empty() && !message.thinking.empty() &&
        !message.content.empty()) {
      message.thinking += "\n\n" + std::exchange(message.content, "");
    }
  }
  return syntax.calls && syntax.calls->separator ? messages
                                                 : serialize_parallel_calls(std::move(messages));
}

Start find_start(std::string_view prompt, const OutputSyntax& syntax, const ChatMessage& last) {
  if (syntax.is_harmony) {
    const std::string_view message =
        prompt.substr(std::min(prompt.rfind("<|start|>"), prompt.size()));
    if (message.find(harmony::kMessage) == std::string::npos) return Start::turn;
    return message.find(harmony::kThinkingChannel) != std::string::npos ? Start::thinking
                                                                        : Start::content;
  }
  if (last.role == "assistant" && last.tool_calls.empty() && !last.content.empty()) {
    const bool is_open = last.content.find(syntax.thinking_begin) != std::string::npos &&
                         last.content.find(syntax.thinking_end) == std::string::npos;
    return is_open ? Start::thinking : Start::content;
  }
  if (unicode::trim_end(prompt).ends_with(syntax.thinking_end)) return Start::content;
  return unicode::trim_end(prompt).ends_with(syntax.thinking_begin) ? Start::thinking : Start::turn;
}

// Sets where the completion starts. If thinking is disabled and the template ignores that, the
// prompt gets an empty thought.
void plan_thinking(ChatPlan& plan, const ChatTemplate& chat_template) {
  OutputFormat& format = plan.format;
  format.start = find_start(chat_template.render(plan.messages, plan.options), format.syntax,
                            plan.messages.back());
  if (format.allows_thinking || format.start == Start::content) return;
  std::string& prefix = plan.options.completion_prefix;
  if (format.syntax.is_harmony) {
    if (format.start == Start::turn)
      prefix = fmt::format("{}{}", harmony::kThinkingChannel, harmony::kMessage);
    prefix += fmt::format("{}{}", harmony::kEnd, harmony::kStart);
    format.start = Start::turn;
  } else if (format.start == Start::thinking) {
    prefix = "\n" + format.syntax.thinking_end + "\n\n";
    format.start = Start::content;
  }
}

}  // namespace

ChatPlan plan_chat(ChatRequest request, const ChatTemplate* chat_template,
                   const Tokenizer& tokenizer) {
  OutputSyntax syntax;
  if (chat_template != nullptr) {
    std::vector<std::string> stop_texts;
    for (const Token token : tokenizer.get_special_tokens().stop_tokens) {
      stop_texts.push_back(tokenizer.decode_token(token));
    }
    syntax = infer_output_syntax(*chat_template, stop_texts);
  }
  check_tools(request);
  check_support(request, syntax);
  ChatPlan plan{
      .messages = normalize_history(std::move(request.messages), syntax),
      .options = request.options,
      .format = OutputFormat{.syntax = syntax,
                             .allows_thinking = request.options.enable_thinking.value_or(true),
                             .tools = std::move(request.options.tools),
                             .tool_choice = std::move(request.tool_choice),
                             .schema = std::move(request.schema)}};
  if (chat_template != nullptr && syntax.supports_thinking() && !plan.messages.empty()) {
    plan_thinking(plan, *chat_template);
  }
  plan.grammar = make_output_grammar(plan.format);
  plan.visible_tokens = tokenizer.encode(list_markup(plan.format), ControlTokens::parsed);
  std::erase_if(plan.visible_tokens,
                [&](Token token) { return !tokenizer.is_control_token(token); });
  return plan;
}

void set_thinking_level(std::string_view level, ChatOptions& options) {
  if (level == "minimal") level = "low";
  if (level == "xhigh" || level == "max") level = "high";
  if (level != "none" && level != "low" && level != "medium" && level != "high") {
    fail(ErrorCode::invalid_argument,
         "the thinking level '{}' is not one of none, minimal, low, medium, high, xhigh and max",
         make_printable(level));
  }
  options.enable_thinking = level != "none";
  options.thinking_level = level == "none" ? "" : level;
}

}  // namespace temper
