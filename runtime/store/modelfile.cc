#include "runtime/store/modelfile.h"

#include <algorithm>
#include <array>
#include <optional>

#include "runtime/base/environment.h"
#include "runtime/base/error.h"
#include "runtime/base/letter_case.h"
#include "runtime/formats/printable.h"
#include "runtime/model/synthetic/synthetic.h"
#include "runtime/store/blobs.h"
#include "runtime/store/hub_name.h"
#include "runtime/store/model_name.h"
#include "runtime/text/go_template.h"
#include "runtime/text/text_file.h"
#include "runtime/text/unicode.h"

namespace temper {
namespace {

using unicode::trim_end;
using unicode::trim_start;

// A Modelfile with a long license is about 50 KB.
constexpr uint64_t kMaxModelfileBytes = 16 * kMiB;
constexpr size_t kNotFound = std::string_view::npos;
constexpr std::string_view kTripleQuote = R"(""")";

constexpr auto kUnsupportedInstructions =
    std::to_array<std::string_view>({"ADAPTER", "DRAFT", "RENDERER", "PARSER"});
// They declare an Ollama version and features, which cannot change a result.
constexpr auto kInertInstructions = std::to_array<std::string_view>({"REQUIRES", "CAPABILITY"});
constexpr auto kTextInstructions =
    std::to_array<std::string_view>({"FROM", "TEMPLATE", "SYSTEM", "LICENSE"});

bool is_message_role(std::string_view role) {
  return role == "system" || role == "user" || role == "assistant";
}

std::string_view consume(std::string_view& text, size_t size) {
  const std::string_view consumed = text.substr(0, size);
  text.remove_prefix(consumed.size());
  return consumed;
}

std::string_view peek_line(std::string_view text) { return text.substr(0, text.find('\n')); }

std::string_view consume_line(std::string_view& text) { return consume(text, text.find('\n')); }

// Removes and returns the first word of `text`, and removes the spaces after it on the same line.
std::string_view consume_word(std::string_view& text) {
  size_t size = 0;
  while (size < text.size() &&
         !unicode::is_space(unicode::decode_first_character(text.substr(size)).code)) {
    ++size;
  }
  const std::string_view word = consume(text, size);
  consume(text, peek_line(text).size() - trim_start(peek_line(text)).size());
  return word;
}

// Returns the offset of the `quote` that ends `line` or, if `allows_comment`, precedes a comment.
size_t find_closing_quote(std::string_view line, std::string_view quote, bool allows_comment) {
  if (trim_end(line).ends_with(quote)) return trim_end(line).size() - quote.size();
  if (!allows_comment) return kNotFound;
  for (size_t offset = line.find(quote); offset != kNotFound;
       offset = line.find(quote, offset + 1)) {
    const std::string_view rest = line.substr(offset + quote.size());
    if (!rest.starts_with('#') && trim_start(rest).starts_with('#')) return offset;
  }
  return kNotFound;
}

// Returns true if `line`, which continues the `value` that `quote` opened, is almost certainly an
// instruction. Then the author omitted the closing quote, and a later value's quote was taken for
// it.
bool is_instruction_inside_value(std::string_view line, std::string_view quote,
                                 std::string_view value) {
  line = trim_start(line);
  const std::string_view keyword = consume_word(line);
  const std::string name = to_upper_case(keyword);
  const bool has_argument =
      (name == "PARAMETER" && is_parameter_name(to_lower_case(consume_word(line)))) ||
      (name == "MESSAGE" && is_message_role(to_lower_case(consume_word(line))));
  if (!has_argument && std::ranges::count(kTextInstructions, name) == 0) return false;
  if (line.starts_with(quote)) return true;
  return quote != kTripleQuote &&
         (has_argument || (keyword == name && value.find('"') != kNotFound));
}

// Removes and returns a quoted value of any number of lines, which has no escapes.
std::string_view consume_quoted_value(std::string_view& text) {
  const std::string_view quote = consume(text, text.starts_with(kTripleQuote) ? 3 : 1);
  const char* const start = text.data();
  std::vector<std::string_view> lines;
  size_t closing = kNotFound;
  while (closing == kNotFound) {
    if (!lines.empty()) consume(text, 1);
    if (text.empty()) fail(ErrorCode::invalid_argument, "no line ends with the closing quote");
    lines.push_back(consume_line(text));
    closing = find_closing_quote(lines.back(), quote, lines.size() == 1 || quote == kTripleQuote);
  }
  const std::string_view value(start, lines.back().data() + closing);
  for (const std::string_view line : std::span(lines).subspan(1)) {
    if (!is_instruction_inside_value(line, quote, value)) continue;
    fail(ErrorCode::invalid_argument, "the opening {} is not closed before the instruction '{}'{}",
         quote, make_printable(line),
         quote == kTripleQuote ? "" : R"(; if that line is text, enclose the value in """)");
  }
  return value;
}

// Removes and returns a value: the rest of the line, or a quoted text.
std::string_view consume_value(std::string_view& text) {
  if (peek_line(text).empty()) fail(ErrorCode::invalid_argument, "the value is missing");
  if (text.starts_with("\u201c")) {
    fail(ErrorCode::invalid_argument, "the value starts with a curly quote; use straight ones");
  }
  return text.starts_with('"') ? consume_quoted_value(text) : trim_end(consume_line(text));
}

class ModelfileParser {
 public:
  ModelfileParser(std::string_view text, std::string directory)
      : text_(text), rest_(text), directory_(std::move(directory)) {}

  CreateSpec read(const std::string& path) && {
    while (!(rest_ = trim_start(rest_)).empty()) {
      const char* const start = rest_.data();
      try {
        read_instruction();
      } catch (const Error& error) {
        fail(error.code() == ErrorCode::unsupported ? error.code() : ErrorCode::invalid_argument,
             "{}, line {}: {}", path, std::count(text_.begin(), start, '\n') + 1, error.what());
      }
    }
    if (!has_source()) fail(ErrorCode::invalid_argument, "{} has no FROM line", path);
    return std::move(spec_);
  }

 private:
  bool has_source() const { return !spec_.from.empty() || !spec_.path.empty(); }

  void read_instruction() {
    if (rest_.starts_with('#')) {
      consume_line(rest_);
      return;
    }
    const std::string name = to_upper_case(consume_word(rest_));
    ModelSettings& settings = spec_.settings;
    if (name == "FROM") {
      read_source();
    } else if (name == "TEMPLATE") {
      settings.go_template = read_text_value();
      const GoTemplate checked(settings.go_template);
    } else if (name == "SYSTEM") {
      settings.system = read_text_value();
    } else if (name == "LICENSE") {
      settings.licenses.push_back(read_text_value());
    } else if (name == "MESSAGE") {
      read_message();
    } else if (name == "PARAMETER") {
      const std::string parameter = to_lower_case(consume_word(rest_));
      add_parameter(settings.parameters, parameter,
                    parameter == "stop" ? read_text_value() : read_short_value());
    } else if (std::ranges::count(kInertInstructions, name) > 0) {
      read_short_value();
    } else if (std::ranges::count(kUnsupportedInstructions, name) > 0) {
      fail(ErrorCode::unsupported, "Temper does not support {}", name);
    } else {
      fail(
          ErrorCode::invalid_argument,
          "'{}' is none of FROM, TEMPLATE, SYSTEM, PARAMETER, MESSAGE and LICENSE; text of several "
          "lines goes between {} and {}",
          make_printable(name), kTripleQuote, kTripleQuote);
    }
  }

  std::string read_text_value() { return std::string(consume_value(rest_)); }

  // Reads a name or a number, after which '#' starts a comment. In a text value '#' is literal.
  std::string read_short_value() {
    const bool is_quoted = rest_.starts_with('"');
    std::string value = read_text_value();
    if (is_quoted) return value;
    return std::string(
        trim_end(std::string_view(value).substr(0, std::min(value.find(" #"), value.find("\t#")))));
  }

  void read_message() {
    std::string role = to_lower_case(consume_word(rest_));
    if (!is_message_role(role)) {
      fail(ErrorCode::invalid_argument, "the role '{}' is none of system, user and assistant",
           make_printable(role));
    }
    spec_.settings.messages.push_back({std::move(role), read_text_value()});
  }

  void read_source() {
    if (has_source()) fail(ErrorCode::invalid_argument, "there is a second FROM");
    const std::string source = read_short_value();
    const std::string home = get_environment_variable("HOME");
    const std::string path = source.starts_with("~/") && !home.empty() ? home + source.substr(1)
                             : source.starts_with('/')                 ? source
                                                                       : directory_ + source;
    if (is_synthetic_name(source)) {
      spec_.path = source;
    } else if (is_model_path(path) || !ModelName::try_parse(source) ||
               (source.ends_with(".gguf") && !HubName::parse(source))) {
      spec_.path = path;
    } else {
      spec_.from = source;
    }
  }

  std::string_view text_;
  std::string_view rest_;
  std::string directory_;  // Empty, or with a trailing slash.
  CreateSpec spec_;
};

// Returns true if `quoted` parses as exactly `value`.
bool parses_as(std::string_view quoted, std::string_view value) {
  try {
    return consume_value(quoted) == value && quoted.empty();
  } catch (const Error&) {
    return false;
  }
}

// Returns the line for `instruction`, with the simplest quoting that parses back to `value`.
std::string format_instruction(std::string_view instruction, std::string_view value) {
  // A Modelfile is UTF-8 text, whose line endings are normalized.
  const bool is_text = unicode::get_valid_prefix_size(value) == value.size() &&
                       value.find_first_of(std::string_view("\r\0", 2)) == kNotFound;
  // After FROM's bare value, '#' would start a comment.
  const bool may_be_bare = trim_start(value) == value && value.find('#') == kNotFound;
  const std::string_view preferred = value.find('\n') != kNotFound ? kTripleQuote
                                     : may_be_bare                 ? ""
                                                                   : "\"";
  for (const std::string_view quote : {preferred, std::string_view("\""), kTripleQuote}) {
    const std::string quoted = fmt::format("{0}{1}{0}", quote, value);
    if (is_text && parses_as(quoted, value)) return fmt::format("{} {}\n", instruction, quoted);
  }
  fail(ErrorCode::unsupported,
       "a Modelfile cannot represent this model's {}, because of a carriage return, a byte that is "
       "not text, or quotes that would end the value; `show --json` prints it, and FROM with the "
       "model's name inherits it",
       instruction);
}

}  // namespace

CreateSpec read_modelfile(const std::string& path) {
  std::string text = read_text(path, kMaxModelfileBytes);
  std::ranges::replace(text, '\r', '\n');
  return ModelfileParser(text, path.substr(0, path.rfind('/') + 1)).read(path);
}

std::string write_modelfile(std::string_view from, const ModelSettings& settings) {
  std::string text;
  const auto add_instruction = [&](std::string_view instruction, std::string_view value) {
    text += format_instruction(instruction, value);
  };
  add_instruction("FROM", from);
  if (!settings.go_template.empty()) add_instruction("TEMPLATE", settings.go_template);
  if (!settings.system.empty()) add_instruction("SYSTEM", settings.system);
  Parameters numbers = settings.parameters;
  const auto stops = numbers.extract("stop");
  for (const auto& [name, value] : format_parameters(numbers))
    add_instruction("PARAMETER " + name, value);
  if (stops) {
    for (const std::string& stop : std::get<std::vector<std::string>>(stops.mapped())) {
      add_instruction("PARAMETER stop", stop);
    }
  }
  for (const ChatMessage& message : settings.messages) {
    if (!is_message_role(message.role)) {
      fail(ErrorCode::unsupported, "a Modelfile cannot represent a MESSAGE with the role '{}'",
           make_printable(message.role));
    }
    if (!message.thinking.empty() || !message.tool_calls.empty() || !message.images.empty()) {
      fail(ErrorCode::unsupported,
           "a Modelfile cannot represent a MESSAGE with thinking, tool calls or images");
    }
    add_instruction("MESSAGE " + message.role, message.content);
  }
  for (const std::string& license : settings.licenses) add_instruction("LICENSE", license);
  return text;
}

std::string write_modelfile(const StoredModel& model) {
  std::string text = write_modelfile(model.weights_path, model.settings);
  const std::string blob_directory = model.weights_path.substr(0, model.weights_path.rfind('/'));
  for (const Layer& layer : model.manifest.layers) {
    const std::string path =
        fmt::format("{}/sha256-{}", blob_directory, get_digest_hex(layer.digest));
    const std::string_view kind = layer.get_kind();
    if (kind == "adapter" || kind == "draft") text += format_instruction(to_upper_case(kind), path);
    if (kind == "projector" || (kind == "model" && path != model.weights_path))
      text += format_instruction("FROM", path);
  }
  if (!model.details.renderer.empty())
    text += format_instruction("RENDERER", model.details.renderer);
  if (!model.details.parser.empty()) text += format_instruction("PARSER", model.details.parser);
  return text;
}

}  // namespace temper
