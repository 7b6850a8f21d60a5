#include "runtime/text/chat_json.h"

#include <vector>

#include "runtime/text/unicode.h"

namespace temper {

std::string serialize_json(Json value,
                           const std::function<std::string(std::string_view)>& transform) {
  const auto quote = [&](std::string_view text) {
    return (transform ? JsonText(transform(text)) : JsonText(text)).get_text();
  };
  switch (value.get_kind()) {
    case Json::Kind::null: return "null";
    case Json::Kind::boolean: return JsonText(value.get_boolean()).get_text();
    case Json::Kind::integer: return JsonText(value.get_integer()).get_text();
    case Json::Kind::real: {
      const std::string text = JsonText(value.get_number()).get_text();
      return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
    }
    case Json::Kind::string: return quote(value.get_string());
    case Json::Kind::list:
    case Json::Kind::object: break;
  }
  const bool is_object = value.get_kind() == Json::Kind::object;
  std::string text = is_object ? "{" : "[";
  for (const Json child : value) {
    if (text.size() > 1) text += ',';
    if (is_object) text += quote(child.get_key()) + ":";
    text += serialize_json(child, transform);
  }
  return text + (is_object ? '}' : ']');
}

std::string read_tool_arguments(Json arguments) {
  if (arguments.is_null()) return "{}";
  if (arguments.get_kind() == Json::Kind::object) return serialize_json(arguments);
  if (unicode::trim_start(arguments.get_string()).empty()) return "{}";
  const JsonDocument document(arguments.get_string(), "the arguments of a tool call");
  const Json root = document.get_root();
  if (root.get_kind() != Json::Kind::object) root.throw_invalid("is not an object");
  return serialize_json(root);
}

void read_message_details(Json json, ChatMessage& message) {
  for (const char* key : {"reasoning_content", "reasoning", "thinking"}) {
    if (!json[key].is_null()) message.thinking = json[key].get_string();
  }
  for (const Json call : json["tool_calls"]) {
    message.tool_calls.push_back({std::string(call["function"]["name"].get_string()),
                                  read_tool_arguments(call["function"]["arguments"]),
                                  std::string(call["id"].get_string_or(""))});
  }
  message.tool_name =
      json["tool_name"].get_string_or(message.role == "tool" ? json["name"].get_string_or("") : "");
  message.tool_call_id = json["tool_call_id"].get_string_or("");
  for (const Json image : json["images"]) message.images.emplace_back(image.get_string());
}

JsonText tool_call_to_json(const ToolCall& call, size_t index) {
  JsonObjectText json;
  if (!call.id.empty()) json.add_member("id", call.id);
  return json.add_member("function",
                         JsonObjectText{{"index", index},
                                        {"name", call.name},
                                        {"arguments", JsonText::from_serialized(call.arguments)}});
}

JsonObjectText message_to_json(const ChatMessage& message, size_t first_call_index) {
  JsonObjectText json{{"role", message.role}, {"content", message.content}};
  if (!message.thinking.empty()) json.add_member("thinking", message.thinking);
  if (!message.images.empty()) json.add_member("images", JsonText::make_array(message.images));
  std::vector<JsonText> calls;
  calls.reserve(message.tool_calls.size());
  for (const ToolCall& call : message.tool_calls)
    calls.push_back(tool_call_to_json(call, first_call_index + calls.size()));
  if (!calls.empty()) json.add_member("tool_calls", JsonText::make_array(calls));
  if (!message.tool_name.empty()) json.add_member("tool_name", message.tool_name);
  if (!message.tool_call_id.empty()) json.add_member("tool_call_id", message.tool_call_id);
  return json;
}

JsonText tools_to_json(std::span<const Tool> tools) {
  std::vector<JsonText> list;
  for (const Tool& tool : tools) {
    list.push_back(JsonObjectText{
        {"type", "function"},
        {"function", JsonObjectText{{"name", tool.name},
                                    {"description", tool.description},
                                    {"parameters", JsonText::from_serialized(tool.parameters)}}}});
  }
  return JsonText::make_array(list);
}

}  // namespace temper
