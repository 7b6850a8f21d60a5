#include "runtime/text/go/chat_values.h"

#include "runtime/text/chat_json.h"

namespace temper::go {
namespace {

// A schema has not been validated here, so a keyword that is not of `kind` is returned as null.
Json get_keyword(Json schema, std::string_view name, Json::Kind kind) {
  static const JsonDocument absent("null", "null");
  const bool is_present =
      schema.get_kind() == Json::Kind::object && schema[name].get_kind() == kind;
  return is_present ? schema[name] : absent.get_root();
}

Text get_text(Json schema, std::string_view name) {
  return {get_keyword(schema, name, Json::Kind::string).get_string_or("")};
}

std::vector<Value> list_types(Json property) {
  std::vector<Value> types;
  if (Text type = get_text(property, "type"); !type.view.empty())
    types.emplace_back(std::move(type));
  for (const Json type : get_keyword(property, "type", Json::Kind::list)) {
    if (type.get_kind() == Json::Kind::string) types.emplace_back(Text{type.get_string()});
  }
  return types;
}

std::string get_type_script_type(Json property) {
  std::string result;
  const auto append_type = [&](std::string_view type) {
    result.append(result.empty() ? "" : " | ").append(type);
  };
  for (const Json branch : get_keyword(property, "anyOf", Json::Kind::list)) {
    append_type(get_type_script_type(branch));
  }
  if (!result.empty()) return result;
  for (const Value& value : list_types(property)) {
    std::string_view type = value.as<Text>()->view;
    if (type == "integer") type = "number";
    if (type == "array") type = "any[]";
    append_type(type == "object" ? "Record<string, any>" : type);
  }
  return result.empty() ? "any" : result;
}

}  // namespace

Value ChatValues::make_list(std::vector<Value> items, bool is_type) {
  // An empty list has a non-null pointer, which distinguishes it from Go's nil.
  items.reserve(1);
  const std::vector<Value>& stored = lists_.emplace_back(std::move(items));
  return List{stored.data(), stored.size(), is_type};
}

Value ChatValues::make_struct(std::vector<Member> members, const Value* json) {
  return Record{&records_.emplace_back(std::move(members)), false, json};
}

const Value* ChatValues::convert_and_store(Json json) {
  return make_list({convert_json(json)}).as<List>()->first;
}

Value ChatValues::convert_json(Json json) {
  switch (json.get_kind()) {
    case Json::Kind::null: return {};
    case Json::Kind::boolean: return json.get_boolean();
    case Json::Kind::integer: return json.get_integer();
    case Json::Kind::real: return json.get_number();
    case Json::Kind::string: return Text{json.get_string()};
    case Json::Kind::list:
    case Json::Kind::object: break;
  }
  if (json.get_kind() == Json::Kind::list) {
    std::vector<Value> items;
    for (const Json item : json) items.push_back(convert_json(item));
    return make_list(std::move(items));
  }
  std::vector<Member> members;
  for (const Json member : json) members.push_back({member.get_key(), convert_json(member)});
  return Record{&records_.emplace_back(std::move(members)), true};
}

Value ChatValues::convert_call(const ToolCall& call, size_t index) {
  const Json json =
      documents_.emplace_back(tool_call_to_json(call, index).get_text(), "a tool call").get_root();
  const Value arguments = convert_json(json["function"]["arguments"]);
  const Value function_json = make_struct({{"name", Text{call.name}}, {"arguments", arguments}});
  const Value function = make_struct(
      {{"Index", static_cast<int64_t>(index)}, {"Name", Text{call.name}}, {"Arguments", arguments}},
      make_list({function_json}).as<List>()->first);
  return make_struct({{"ID", Text{call.id}}, {"Function", function}}, convert_and_store(json));
}

Value ChatValues::convert_messages(std::span<const ChatMessage> messages) {
  std::vector<Value> records;
  for (const ChatMessage& message : messages) {
    std::vector<Value> calls;
    calls.reserve(message.tool_calls.size());
    for (const ToolCall& call : message.tool_calls)
      calls.push_back(convert_call(call, calls.size()));
    records.push_back(
        make_struct({{"Role", Text{message.role}},
                     {"Content", Text{message.content}},
                     {"Thinking", Text{message.thinking}},
                     {"Images", List{}},
                     {"ToolCalls", calls.empty() ? List{} : make_list(std::move(calls))},
                     {"ToolName", Text{message.tool_name}},
                     {"ToolCallID", Text{message.tool_call_id}}}));
  }
  return records.empty() ? List{} : make_list(std::move(records));
}

Value ChatValues::convert_properties(Json properties) {
  std::vector<Member> members;
  for (const Json property : properties)
    members.push_back({property.get_key(), convert_property(property)});
  return Record{&records_.emplace_back(std::move(members)), true};
}

Value ChatValues::convert_property(Json property) {
  using enum Json::Kind;
  std::vector<Value> branches;
  for (const Json branch : get_keyword(property, "anyOf", list))
    branches.push_back(convert_property(branch));
  return make_struct(
      {{"AnyOf", make_list(std::move(branches))},
       {"Type", make_list(list_types(property), /*is_type=*/true)},
       {"Items", convert_json(get_keyword(property, "items", object))},
       {"Description", get_text(property, "description")},
       {"Enum", convert_json(get_keyword(property, "enum", list))},
       {"Properties", convert_properties(get_keyword(property, "properties", object))},
       {"Required", convert_json(get_keyword(property, "required", list))},
       {"ToTypeScriptType", Value::from_string(get_type_script_type(property))}},
      convert_and_store(property));
}

Value ChatValues::convert_tools(std::span<const Tool> tools) {
  using enum Json::Kind;
  if (tools.empty()) return List{};
  std::vector<Value> records;
  for (const Json tool :
       documents_.emplace_back(tools_to_json(tools).get_text(), "the tools").get_root()) {
    const Json function = tool["function"];
    const Json schema = function["parameters"];
    const Value parameters =
        make_struct({{"Type", get_text(schema, "type")},
                     {"Defs", convert_json(get_keyword(schema, "$defs", object))},
                     {"Items", convert_json(get_keyword(schema, "items", object))},
                     {"Required", convert_json(get_keyword(schema, "required", list))},
                     {"Properties", convert_properties(get_keyword(schema, "properties", object))}},
                    convert_and_store(schema));
    const Value function_record = make_struct({{"Name", get_text(function, "name")},
                                               {"Description", get_text(function, "description")},
                                               {"Parameters", parameters}},
                                              convert_and_store(function));
    records.push_back(make_struct(
        {{"Type", get_text(tool, "type")}, {"Items", Value()}, {"Function", function_record}},
        convert_and_store(tool)));
  }
  return make_list(std::move(records));
}

}  // namespace temper::go
