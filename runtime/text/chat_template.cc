#include "runtime/text/chat_template.h"

#include <deque>

#include "runtime/text/chat_json.h"
#include "runtime/text/go_template.h"
#include "runtime/text/jinja/template.h"
#include "runtime/text/text_file.h"
#include "runtime/text/unicode.h"

namespace temper {
namespace {

using jinja::Value;

// Returns the chat_template of `config`: the string itself, or the one named "default" among
// several.
std::optional<std::string> find_default_template(const Metadata& config) {
  for (const std::string_view key : {"chat_template", "chat_template.default"}) {
    if (auto source = config.find<std::string>(key)) return source;
  }
  for (int index = 0;; ++index) {
    const std::string entry = fmt::format("chat_template.{}.", index);
    const auto name = config.find<std::string_view>(entry + "name");
    if (!name && index == 0) return std::nullopt;
    if (!name) config.throw_invalid("chat_template", "has no template named 'default'");
    if (*name == "default") return config.get<std::string>(entry + "template");
  }
}

// Builds the variables of a Jinja template, in the form that transformers gives them.
class JinjaVariables {
 public:
  explicit JinjaVariables(jinja::Sandbox& sandbox) : sandbox_(sandbox) {}

  // Does nothing if `name` is defined.
  void define(std::string_view name, const Value& value) {
    for (size_t index = 0; index < variables_.size(); index += 2) {
      if (variables_[index].text == name) return;
    }
    append_member(variables_, name, value);
  }

  Json parse_json(std::string_view text) {
    return documents_.emplace_back(text, "the template's input").get_root();
  }

  Value convert_message(const ChatMessage& message) {
    std::vector<Value> members;
    append_member(members, "role", Value::from_string_view(message.role));
    append_member(members, "content", Value::from_string_view(message.content));
    using Field = std::pair<std::string_view, std::string_view>;
    for (const auto& [key, text] :
         {Field("reasoning_content", message.thinking), Field("thinking", message.thinking),
          Field("name", message.tool_name), Field("tool_call_id", message.tool_call_id)}) {
      if (!text.empty()) append_member(members, key, Value::from_string_view(text));
    }
    std::vector<Value> calls;
    for (const ToolCall& call : message.tool_calls) {
      const JsonObjectText function{{"name", call.name},
                                    {"arguments", JsonText::from_serialized(call.arguments)}};
      calls.push_back(sandbox_.from_json(parse_json(JsonObjectText{
          {"id", call.id},
          {"type", "function"},
          {"function", function}}.get_text())));
    }
    if (!calls.empty()) append_member(members, "tool_calls", sandbox_.make_list(std::move(calls)));
    return sandbox_.make_container(Value::Kind::dict, std::move(members));
  }

  Value finish() { return sandbox_.make_container(Value::Kind::dict, std::move(variables_)); }

 private:
  static void append_member(std::vector<Value>& members, std::string_view key, const Value& value) {
    members.insert(members.end(), {Value::from_string_view(key), value});
  }

  jinja::Sandbox& sandbox_;
  std::deque<JsonDocument> documents_;
  std::vector<Value> variables_;
};

// Escapes the control tokens in every text that a client supplies.
void escape_input(const Tokenizer& tokenizer, std::span<ChatMessage> messages,
                  ChatOptions& options) {
  const auto escape = [&](std::string_view text) { return tokenizer.escape_control_tokens(text); };
  const auto escape_texts = [&](std::initializer_list<std::string*> texts) {
    for (std::string* text : texts) *text = escape(*text);
  };
  const auto escape_json = [&](std::string& json) {
    if (!json.empty())
      json = serialize_json(JsonDocument(json, "the template's input").get_root(), escape);
  };
  for (ChatMessage& message : messages) {
    escape_texts({&message.role, &message.content, &message.thinking, &message.tool_name,
                  &message.tool_call_id});
    for (ToolCall& call : message.tool_calls) {
      escape_texts({&call.name, &call.id});
      escape_json(call.arguments);
    }
  }
  for (Tool& tool : options.tools) {
    escape_texts({&tool.name, &tool.description});
    escape_json(tool.parameters);
  }
  escape_json(options.template_arguments);
}

}  // namespace

ChatTemplate::ChatTemplate(std::string_view source, std::string bos, std::string eos)
    : ChatTemplate(source, {{"bos_token", std::move(bos)}, {"eos_token", std::move(eos)}}) {}

ChatTemplate::ChatTemplate(std::string_view source, NamedTokens named_tokens)
    : jinja_template_(std::make_shared<jinja::Template>(source)),
      named_tokens_(std::move(named_tokens)),
      source_(source) {}

ChatTemplate::ChatTemplate(const GoTemplate& go_template)
    : go_template_(std::make_shared<GoTemplate>(go_template)), source_(go_template.get_source()) {}

std::string ChatTemplate::render(std::span<const ChatMessage> messages,
                                 const ChatOptions& options) const {
  if (go_template_) return go_template_->render(messages, options) + options.completion_prefix;
  const bool is_continuation = options.add_generation_prompt && !messages.empty() &&
                               messages.back().role == "assistant" &&
                               messages.back().tool_calls.empty();
  return (is_continuation ? render_continuation(messages, options)
                          : render_jinja(messages, options)) +
         options.completion_prefix;
}

std::string ChatTemplate::render_continuation(std::span<const ChatMessage> messages,
                                              const ChatOptions& options) const {
  // A tag marks the end of the final message in the output. If the template trims the message, the
  // space after the tag is missing, and the message's own trailing whitespace is removed too.
  constexpr std::string_view kTag = "CONTINUE_FINAL_MESSAGE_TAG";
  std::vector<ChatMessage> tagged_messages(messages.begin(), messages.end());
  tagged_messages.back().content.append(kTag).append(" ");
  ChatOptions closed_options = options;
  closed_options.add_generation_prompt = false;
  const std::string text = render_jinja(tagged_messages, closed_options);
  const size_t offset = text.rfind(kTag);
  if (offset == std::string::npos) {
    fail(ErrorCode::invalid_argument,
         "the final message is the assistant's, but the chat template omits it, so it cannot be "
         "continued");
  }
  const std::string_view prompt = std::string_view(text).substr(0, offset);
  return std::string(text[offset + kTag.size()] == ' ' ? prompt : unicode::trim_end(prompt));
}

std::string ChatTemplate::render_jinja(std::span<const ChatMessage> messages,
                                       const ChatOptions& options) const {
  jinja::Sandbox sandbox;
  JinjaVariables variables(sandbox);
  std::vector<Value> message_values;
  for (const ChatMessage& message : messages)
    message_values.push_back(variables.convert_message(message));
  variables.define("messages", sandbox.make_list(std::move(message_values)));
  variables.define("add_generation_prompt", Value::from_boolean(options.add_generation_prompt));
  for (const auto& [name, text] : named_tokens_)
    variables.define(name, Value::from_string_view(text));
  variables.define("tools", options.tools.empty() ? Value::make_none()
                                                  : sandbox.from_json(variables.parse_json(
                                                        tools_to_json(options.tools).get_text())));
  if (options.enable_thinking)
    variables.define("enable_thinking", Value::from_boolean(*options.enable_thinking));
  if (!options.thinking_level.empty()) {
    variables.define("reasoning_effort", Value::from_string_view(options.thinking_level));
  }
  if (!options.template_arguments.empty()) {
    for (const Json argument : variables.parse_json(options.template_arguments)) {
      variables.define(argument.get_key(), sandbox.from_json(argument));
    }
  }
  variables.define("documents", Value::make_none());
  return jinja_template_->render(sandbox, variables.finish());
}

std::vector<Token> ChatTemplate::encode(const Tokenizer& tokenizer,
                                        std::span<const ChatMessage> messages,
                                        const ChatOptions& options) const {
  std::vector<ChatMessage> escaped_messages(messages.begin(), messages.end());
  ChatOptions escaped_options = options;
  escape_input(tokenizer, escaped_messages, escaped_options);
  const std::string prompt = render(escaped_messages, escaped_options);
  if (go_template_) return tokenizer.encode_prompt(prompt, ControlTokens::parsed_unless_escaped);
  std::vector<Token> tokens = tokenizer.encode(prompt, ControlTokens::parsed_unless_escaped);
  if (tokenizer.get_special_tokens().add_bos_to_chat) tokenizer.ensure_bos(tokens);
  return tokens;
}

std::optional<std::string> find_chat_template(const ModelFile& model) {
  if (model.get_format() == ModelFormat::gguf) {
    return model.get_metadata().find<std::string>("tokenizer.chat_template");
  }
  if (const auto path = model.find_auxiliary_file("chat_template.jinja"))
    return read_text(*path, kMiB);
  if (auto source = find_default_template(model.read_auxiliary_metadata("tokenizer_config.json")))
    return source;
  return find_default_template(model.read_auxiliary_metadata("chat_template.json"));
}

std::optional<ChatTemplate> load_chat_template(const ModelFile& model, const Tokenizer& tokenizer) {
  return load_chat_template(model, tokenizer.get_special_tokens().named_tokens);
}

std::optional<ChatTemplate> load_chat_template(const ModelFile& model,
                                               const NamedTokens& named_tokens) {
  const std::optional<std::string> source = find_chat_template(model);
  if (!source || source->empty()) return std::nullopt;
  return ChatTemplate(*source, named_tokens);
}

}  // namespace temper
