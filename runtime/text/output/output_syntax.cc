#include "runtime/text/output/output_syntax.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "runtime/base/error.h"
#include "runtime/text/unicode.h"

namespace temper {
namespace {

constexpr std::string_view kContent = "PROBE_CONTENT";
constexpr std::string_view kThinking = "PROBE_THINKING";
constexpr std::string_view kShortId = "PROBEID00";
constexpr std::string_view kArguments =
    R"({"PROBE_KEY1":"PROBE_VALUE1","PROBE_KEY2":"PROBE_VALUE2"})";
constexpr size_t kNotFound = std::string_view::npos;

std::string trim(std::string_view text) {
  return std::string(unicode::trim_end(unicode::trim_start(text)));
}

// Returns the parts of `text` around the first occurrences of `markers`, which must be in order.
std::optional<std::vector<std::string>> split_at(std::string_view text,
                                                 std::initializer_list<std::string_view> markers) {
  std::vector<std::string> parts;
  for (const std::string_view marker : markers) {
    const size_t offset = text.find(marker);
    if (offset == kNotFound) return std::nullopt;
    parts.emplace_back(text.substr(0, offset));
    text.remove_prefix(offset + marker.size());
  }
  parts.emplace_back(text);
  return parts;
}

// Returns `text` without the prefix that it shares with `reference`. A tag is not split.
std::string remove_common_prefix(std::string_view text, std::string_view reference) {
  size_t size = std::ranges::mismatch(text, reference).in1 - text.begin();
  const size_t bracket = text.substr(0, size).find_last_of("<>[]");
  if (size < reference.size() && bracket != kNotFound &&
      (text[bracket] == '<' || text[bracket] == '[')) {
    size = bracket;
  }
  return std::string(text.substr(unicode::get_valid_prefix_size(text.substr(0, size))));
}

class Prober {
 public:
  Prober(const ChatTemplate& chat_template, std::span<const std::string> stop_texts)
      : template_(chat_template), stop_texts_(stop_texts) {}

  OutputSyntax infer_syntax() {
    OutputSyntax syntax;
    const std::string plain = render({"assistant", std::string(kContent)});
    syntax.renders_tools = plain.find("PROBE_TOOL") != kNotFound;
    const auto parts = split_at(plain, {"PROBE_USER", kContent});
    if (!parts) return syntax;
    turn_begin_ = (*parts)[1];
    turn_end_ = trim(cut_at_stop((*parts)[2]));
    syntax.is_harmony = turn_begin_.find(harmony::kStart) != kNotFound &&
                        turn_begin_.find(harmony::kMessage) != kNotFound;
    if (syntax.is_harmony) return syntax;
    infer_thinking(syntax);
    if (!syntax.renders_tools) return syntax;
    syntax.calls = infer_calls();
    syntax.needs_short_ids = syntax.calls && render_calls(1, "call_of_other_size").empty();
    return syntax;
  }

 private:
  // Returns the prompt for a user message and `reply`, or nothing if the template rejects them.
  std::string render(const ChatMessage& reply) const {
    const Tool tool{
        "PROBE_TOOL", "A probe.",
        R"({"type":"object","properties":{"p":{"type":"string","description":"A probe."}},)"
        R"("required":["p"]})"};
    for (const bool has_tools : {true, false}) {
      try {
        return template_.render(std::array{ChatMessage{"user", "PROBE_USER"}, reply},
                                {.add_generation_prompt = false,
                                 .enable_thinking = true,
                                 .tools = std::vector(has_tools ? 1 : 0, tool)});
      } catch (const Error&) {
        if (!reply.tool_calls.empty()) break;
      }
    }
    return "";
  }

  std::string render_calls(size_t count, std::string_view id) const {
    const ToolCall call{"PROBE_NAME", std::string(kArguments), std::string(id)};
    return render({.role = "assistant", .tool_calls = std::vector(count, call)});
  }

  // Returns what the model generates for `count` calls, without their ids.
  std::string render_generated_calls(size_t count) const {
    const auto parts = split_at(render_calls(count, kShortId), {"PROBE_USER"});
    if (!parts) return "";
    std::string text = cut_at_stop(remove_common_prefix(parts->back(), turn_begin_));
    for (const char* id :
         {R"(, "id": "PROBEID00")", R"("id": "PROBEID00", )", "[CALL_ID]PROBEID00"}) {
      text = unicode::replace_all(text, id, "");
    }
    text = unicode::trim_end(text);
    if (text.ends_with(turn_end_)) text.resize(text.size() - turn_end_.size());
    return text;
  }

  std::string cut_at_stop(std::string text) const {
    for (const std::string& stop : stop_texts_) {
      if (!stop.empty()) text.resize(std::min(text.size(), text.find(stop)));
    }
    return text;
  }

  void infer_thinking(OutputSyntax& syntax) const {
    // Many templates only remove earlier thoughts, and do not write any.
    for (const auto& [begin, end] : {std::pair("<think>", "</think>"), {"[THINK]", "[/THINK]"}}) {
      if (!template_.contains_text(end)) continue;
      syntax.thinking_begin = begin;
      syntax.thinking_end = end;
      return;
    }
    const auto parts =
        split_at(render({"assistant", std::string(kContent), std::string(kThinking)}),
                 {"PROBE_USER", kThinking, kContent});
    if (!parts) return;
    std::string begin = trim(remove_common_prefix((*parts)[1], turn_begin_));
    if (begin.empty()) {  // The template writes the tags even for no thinking.
      begin = trim((*parts)[1]);
      begin.erase(0, begin.find_last_of("<["));
    }
    const std::string end = trim((*parts)[2]);
    if (begin.empty() || end.empty()) return;
    syntax.thinking_begin = begin;
    syntax.thinking_end = end;
  }

  // Splits `after_name` and `closing`, which include the outer tags of the first and the last
  // parameter. `between` is the text from one value to the next key.
  static bool split_parameters(CallSyntax& calls, const std::string& after_key,
                               const std::string& between) {
    const size_t tag = between.rfind('<');
    if (tag == kNotFound) return false;
    const ParameterSyntax parameters{between.substr(tag), after_key, between.substr(0, tag)};
    const std::string end(unicode::trim_end(parameters.end));
    if (!trim(end).starts_with('<') || trim(after_key).empty() ||
        !calls.after_name.ends_with(parameters.begin) || !calls.closing.starts_with(end)) {
      return false;
    }
    calls.after_name.resize(calls.after_name.size() - parameters.begin.size());
    calls.closing.erase(0, end.size());
    if (calls.separator) calls.separator->erase(0, end.size());
    calls.parameters = {parameters.begin, after_key, end};
    return true;
  }

  // Removes the delimiters of the arguments' JSON object from the texts around it.
  static bool split_object(CallSyntax& calls) {
    const size_t open = calls.after_name.rfind('{');
    const size_t close = calls.closing.find('}');
    if (open == kNotFound || trim(calls.after_name.substr(open + 1)) != "\"" ||
        close == kNotFound || trim(calls.closing.substr(0, close)) != "\"") {
      return false;
    }
    calls.after_name.resize(open);
    calls.closing.erase(0, close + 1);
    if (calls.separator) calls.separator->erase(0, close + 1);
    return true;
  }

  std::optional<CallSyntax> infer_calls() const {
    const auto parts =
        split_at(render_generated_calls(1),
                 {"PROBE_NAME", "PROBE_KEY1", "PROBE_VALUE1", "PROBE_KEY2", "PROBE_VALUE2"});
    if (!parts) return std::nullopt;
    CallSyntax calls{.openings = {std::string(unicode::trim_start(parts->front()))},
                     .after_name = (*parts)[1],
                     .closing = parts->back()};
    if (const auto two = split_at(render_generated_calls(2), {"PROBE_VALUE2", "PROBE_NAME"})) {
      calls.separator = (*two)[1];
    }
    const bool is_json = trim(unicode::replace_all((*parts)[2], "\"", "")) == ":";
    if (!(is_json ? split_object(calls) : split_parameters(calls, (*parts)[2], (*parts)[3]))) {
      return std::nullopt;
    }
    if (calls.openings.front() == R"({"name": ")") {  // Llama 3 also writes these.
      calls.openings.insert(calls.openings.end(),
                            {R"({"name":")", R"({"type": "function", "name": ")"});
    }
    return calls;
  }

  const ChatTemplate& template_;
  std::span<const std::string> stop_texts_;
  // The text from the user's message to the assistant's content, and from that to the stop token.
  std::string turn_begin_;
  std::string turn_end_;
};

}  // namespace

std::string CallSyntax::get_tag() const {
  const std::string& opening = openings.front();
  const bool is_bracket_tag = opening.size() > 1 && opening[0] == '[' &&
                              std::isalpha(static_cast<uint8_t>(opening[1])) != 0;
  if (!opening.starts_with('<') && !is_bracket_tag) return "";
  const size_t end = opening.find(is_bracket_tag ? ']' : '>');
  return end == kNotFound ? trim(opening) : opening.substr(0, end + 1);
}

std::vector<std::string> CallSyntax::get_triggers(const std::string& tool_name) const {
  if (const std::string tag = get_tag(); !tag.empty()) return {tag};
  // The trigger ends with the first character after the name that is not whitespace.
  const std::string rest = after_name + (parameters ? "" : "{");
  const std::string_view trimmed = unicode::trim_start(rest);
  const size_t size = rest.size() - trimmed.size() +
                      (trimmed.empty() ? 0 : unicode::decode_first_character(trimmed).bytes);
  std::vector<std::string> triggers;
  triggers.reserve(openings.size());
  for (const std::string& opening : openings) {
    triggers.push_back(opening + tool_name + after_name.substr(0, size));
  }
  return triggers;
}

OutputSyntax infer_output_syntax(const ChatTemplate& chat_template,
                                 std::span<const std::string> stop_texts) {
  return Prober(chat_template, stop_texts).infer_syntax();
}

}  // namespace temper
