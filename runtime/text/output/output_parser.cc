#include "runtime/text/output/output_parser.h"

#include <algorithm>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/text/chat_json.h"
#include "runtime/text/grammar/schema_grammar.h"
#include "runtime/text/unicode.h"

namespace temper {
namespace {

using Kind = OutputPart::Kind;
using Start = OutputFormat::Start;

constexpr std::string_view kSpaces = " \t\r\n";
constexpr size_t kNotFound = std::string_view::npos;

enum class Match : uint8_t { no, incomplete, yes };

bool is_space(char byte) { return kSpaces.find(byte) != kNotFound; }

std::string_view skip_spaces(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(kSpaces), text.size()));
}

// Removes `prefix` from `text`, if it is there.
Match match_text(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return prefix.starts_with(text) ? Match::incomplete : Match::no;
  text.remove_prefix(prefix.size());
  return Match::yes;
}

// Like match_text(), but it ignores whitespace and commas. It may consume text without a match.
Match match_markup(std::string_view& text, std::string_view markup) {
  const auto is_ignored = [](char byte) { return is_space(byte) || byte == ','; };
  for (const char byte : markup) {
    if (is_ignored(byte)) continue;
    while (!text.empty() && is_ignored(text.front())) text.remove_prefix(1);
    if (const Match match = match_text(text, {&byte, 1}); match != Match::yes) return match;
  }
  return Match::yes;
}

// Collects one JSON object, without the whitespace between its tokens.
class ObjectScanner {
 public:
  // Consumes `input` up to the end of the object. Returns whether that was reached.
  bool scan(std::string_view& input) {
    while (!input.empty()) {
      const char byte = input.front();
      input.remove_prefix(1);
      if (is_in_string_ || !is_space(byte)) text_ += byte;
      if (std::exchange(is_escaped_, false)) continue;
      is_escaped_ = is_in_string_ && byte == '\\';
      is_in_string_ ^= byte == '"';
      if (is_in_string_) continue;
      depth_ += byte == '{' ? 1 : 0;
      if (byte == '}' && --depth_ <= 0) return true;
    }
    return false;
  }
  const std::string& get_text() const { return text_; }

 private:
  std::string text_;
  int64_t depth_ = 0;
  bool is_in_string_ = false;
  bool is_escaped_ = false;
};

// Parses thinking in tags, and calls in a CallSyntax.
class TagParser final : public OutputParser {
 public:
  explicit TagParser(const OutputFormat& format) : format_(format), syntax_(format.syntax) {
    if (format.start == Start::thinking) begin_state(State::thinking);
    if (format.start == Start::turn && syntax_.supports_thinking()) state_ = State::turn_start;
    if (!syntax_.calls) return;
    for (const Tool& tool : format.tools) {
      for (std::string& trigger : syntax_.calls->get_triggers(tool.name)) {
        if (std::ranges::count(triggers_, trigger) == 0) triggers_.push_back(std::move(trigger));
      }
    }
  }

 private:
  enum class State : uint8_t {
    turn_start,
    thinking,
    content,
    opening,
    object,
    parameter_key,
    parameter_value,
    separator,
    finished,
  };

  bool advance() override {
    switch (state_) {
      case State::turn_start: return advance_turn_start();
      case State::thinking:
        return emit_until({&syntax_.thinking_end, 1}, Kind::thinking) && skip_thinking_end();
      case State::content: return advance_content();
      case State::opening: return advance_opening();
      case State::object: return object_.scan(rest_) && finish_call(object_.get_text());
      case State::parameter_key: return advance_parameter_key();
      case State::parameter_value: return advance_parameter_value();
      case State::separator:
        return resolve(syntax_.calls->separator ? match_header(*syntax_.calls->separator)
                                                : Match::no);
      case State::finished: break;
    }
    rest_ = {};
    return false;
  }

  bool begin_state(State state) {
    state_ = state;
    spaces_.clear();
    skips_spaces_ = true;
    return true;
  }

  bool advance_turn_start() {
    std::string_view text = skip_spaces(rest_);
    const Match match = match_text(text, syntax_.thinking_begin);
    if (match == Match::incomplete && !is_at_end_) return false;
    state_ = State::content;
    if (match != Match::yes) return true;
    rest_ = text;
    return begin_state(State::thinking);
  }

  bool skip_thinking_end() {
    rest_.remove_prefix(syntax_.thinking_end.size());
    return begin_state(State::content);
  }

  // Emits the text before the first of `markers`. Trailing whitespace is held back in `spaces_`.
  bool emit_until(std::span<const std::string> markers, Kind kind) {
    std::string text;
    const bool is_found = consume_until(markers, text);
    const std::string_view trimmed = skips_spaces_ ? skip_spaces(text) : text;
    skips_spaces_ = skips_spaces_ && trimmed.empty();
    const size_t size = markers.empty() ? trimmed.size() : trimmed.find_last_not_of(kSpaces) + 1;
    if (size > 0) emit_text(kind, std::exchange(spaces_, "").append(trimmed.substr(0, size)));
    spaces_ += trimmed.substr(size);
    if (is_at_end_ && !is_found) emit_text(kind, std::exchange(spaces_, ""));
    return is_found;
  }

  bool advance_content() {
    // JSON content may contain a trigger in a string, so then a call can only be at its start.
    if (!format_.schema.empty() && !triggers_.empty()) {
      Match best = Match::no;
      for (const std::string& trigger : triggers_) {
        std::string_view text = skip_spaces(rest_);
        best = std::max(best, match_text(text, trigger));
      }
      if (best == Match::incomplete && !is_at_end_) return false;
      if (best != Match::yes) triggers_.clear();
    }
    if (!emit_until(triggers_, Kind::content)) return false;
    state_ = State::opening;
    return true;
  }

  bool advance_opening() {
    Match best = Match::no;
    for (const std::string& opening : syntax_.calls->openings) {
      if (best != Match::yes) best = std::max(best, match_header(opening));
    }
    if (best != Match::no || !syntax_.calls->get_tag().empty()) return resolve(best);
    // Without a tag, this is content that resembles a call.
    const size_t size = unicode::decode_first_character(rest_).bytes;
    emit_text(Kind::content, std::exchange(spaces_, "").append(rest_.substr(0, size)));
    rest_.remove_prefix(size);
    if (!format_.schema.empty()) triggers_.clear();
    skips_spaces_ = false;
    state_ = State::content;
    return true;
  }

  // Returns whether to go on after `match`. The rest of a malformed call is dropped.
  bool resolve(Match match) {
    if (match == Match::no) state_ = State::finished;
    return match != Match::incomplete;
  }

  // Consumes `opening`, a tool's name and the markup before its arguments, if all are there.
  Match match_header(std::string_view opening) {
    std::string_view text = rest_;
    if (const Match match = match_markup(text, opening); match != Match::yes) return match;
    text = skip_spaces(text);
    const Tool* longest = nullptr;
    for (const Tool& tool : format_.tools) {
      std::string_view after_name = text;
      const Match match = match_text(after_name, tool.name);
      if (match == Match::incomplete) return match;
      if (match == Match::yes && (longest == nullptr || tool.name.size() > longest->name.size())) {
        longest = &tool;
      }
    }
    if (longest == nullptr) return Match::no;
    text.remove_prefix(longest->name.size());
    if (const Match match = match_markup(text, syntax_.calls->after_name); match != Match::yes) {
      return match;
    }
    rest_ = text;
    tool_ = longest;
    object_ = {};
    parameters_ = {};
    state_ = syntax_.calls->parameters ? State::parameter_key : State::object;
    return Match::yes;
  }

  bool finish_call(std::string_view arguments) {
    emit_call(tool_->name, arguments);
    state_ = State::separator;
    return true;
  }

  bool advance_parameter_key() {
    const ParameterSyntax& syntax = *syntax_.calls->parameters;
    std::string_view text = skip_spaces(rest_);
    const Match match = match_text(text, syntax.begin);
    // A call that is cut off before its closing markup may lack parameters.
    if (match == Match::incomplete && !(is_at_end_ && syntax_.calls->closing.empty())) return false;
    if (match != Match::yes) return finish_call(parameters_.get_text());
    const size_t key_size = text.find(syntax.after_key);
    if (key_size == kNotFound) return false;
    key_ = text.substr(0, key_size);
    rest_ = text.substr(key_size + syntax.after_key.size());
    state_ = State::parameter_value;
    return true;
  }

  bool advance_parameter_value() {
    const std::string& end = syntax_.calls->parameters->end;
    if (!consume_until({&end, 1}, value_)) return false;
    rest_.remove_prefix(end.size());
    const grammar::SchemaDocument document(tool_->parameters, "the tool", /*is_strict=*/false);
    const auto schemas =
        grammar::get_property_schemas(grammar::flatten({document.get_root()}), key_);
    const bool is_null =
        value_ == "null" && (grammar::get_possible_types(schemas) & grammar::kNull) != 0;
    // emit_call() validates and compacts the JSON.
    parameters_.add_member(key_, is_raw_parameter(schemas) && !is_null
                                     ? JsonText(value_)
                                     : JsonText::from_serialized(value_));
    value_.clear();
    state_ = State::parameter_key;
    return true;
  }

  const OutputFormat& format_;
  const OutputSyntax& syntax_;
  std::vector<std::string> triggers_;
  State state_ = State::content;
  std::string spaces_;
  bool skips_spaces_ = false;  // Leading whitespace is dropped.
  // The current call.
  const Tool* tool_ = nullptr;
  ObjectScanner object_;
  JsonObjectText parameters_;
  std::string key_;
  std::string value_;
};

class HarmonyParser final : public OutputParser {
 public:
  explicit HarmonyParser(const OutputFormat& format) : format_(format) {
    if (format.start != Start::turn)
      kind_ = format.start == Start::thinking ? Kind::thinking : Kind::content;
  }

 private:
  bool advance() override {
    if (!kind_) return advance_header();
    if (kind_ == Kind::tool_call) {
      if (!object_.scan(rest_)) return false;
      const bool is_known = std::ranges::count(format_.tools, recipient_, &Tool::name) > 0;
      if (is_known) emit_call(recipient_, object_.get_text());
      kind_.reset();
      return true;
    }
    // JSON content is the last message, and may contain the end marker in a string.
    const bool is_json = kind_ == Kind::content && !format_.schema.empty();
    std::string text;
    const bool is_found = consume_until({&end_marker_, is_json ? 0U : 1U}, text);
    emit_text(*kind_, text);
    if (is_found) kind_.reset();
    return is_found;
  }

  bool advance_header() {
    if (!consume_until({&message_marker_, 1}, header_)) return false;
    rest_.remove_prefix(message_marker_.size());
    const std::string header = std::exchange(header_, "");
    kind_ = header.find(harmony::kThinkingChannel) != kNotFound ? Kind::thinking : Kind::content;
    const size_t recipient = header.find(harmony::kRecipient);
    if (recipient == kNotFound) return true;
    kind_ = Kind::tool_call;
    object_ = {};
    recipient_.clear();
    const std::string_view names =
        std::string_view(header).substr(recipient + harmony::kRecipient.size());
    for (const Tool& tool : format_.tools) {
      if (names.starts_with(tool.name) && tool.name.size() > recipient_.size())
        recipient_ = tool.name;
    }
    return true;
  }

  const OutputFormat& format_;
  const std::string message_marker_{harmony::kMessage};
  const std::string end_marker_{harmony::kEnd};
  std::optional<Kind> kind_;  // Unset in a header.
  std::string header_;
  std::string recipient_;
  ObjectScanner object_;
};

}  // namespace

void append_part(const OutputPart& part, ChatMessage& message) {
  if (part.kind == Kind::tool_call) return message.tool_calls.push_back(part.call);
  (part.kind == Kind::thinking ? message.thinking : message.content) += part.text;
}

std::unique_ptr<OutputParser> OutputParser::create(const OutputFormat& format) {
  if (format.syntax.is_harmony) return std::make_unique<HarmonyParser>(format);
  return std::make_unique<TagParser>(format);
}

std::vector<OutputPart> OutputParser::push(std::string_view text) {
  rest_ = buffer_ += text;
  while (advance()) {
  }
  buffer_.erase(0, buffer_.size() - rest_.size());
  return std::exchange(parts_, {});
}

std::vector<OutputPart> OutputParser::finish() {
  is_at_end_ = true;
  return push("");
}

void OutputParser::emit_text(Kind kind, std::string_view text) {
  if (!text.empty()) parts_.push_back({kind, std::string(text)});
}

void OutputParser::emit_call(const std::string& name, std::string_view arguments) {
  try {
    const JsonDocument document(arguments, name);
    if (document.get_root().get_kind() != Json::Kind::object) return;
  } catch (const Error&) {
    return;
  }
  // The text is kept, because parsing would round numbers.
  ObjectScanner scanner;
  scanner.scan(arguments);
  parts_.push_back({.kind = Kind::tool_call, .call = {name, scanner.get_text()}});
}

bool OutputParser::consume_until(std::span<const std::string> markers, std::string& text) {
  size_t size = 0;
  Match best = Match::no;
  for (; size < rest_.size(); ++size) {
    for (const std::string& marker : markers) {
      std::string_view suffix = rest_.substr(size);
      const Match match = match_text(suffix, marker);
      if (match == Match::yes || !is_at_end_) best = std::max(best, match);
    }
    if (best != Match::no) break;
  }
  text += rest_.substr(0, size);
  rest_.remove_prefix(size);
  return best == Match::yes;
}

}  // namespace temper
