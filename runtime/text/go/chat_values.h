// Messages and tools as Go values, with the field names that Ollama's templates use.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include "runtime/formats/json.h"
#include "runtime/text/chat.h"
#include "runtime/text/go/value.h"

namespace temper::go {

// Owns what its results refer to, other than the strings of their arguments.
class ChatValues {
 public:
  Value convert_messages(std::span<const ChatMessage> messages);
  Value convert_tools(std::span<const Tool> tools);

 private:
  Value make_list(std::vector<Value> items, bool is_type = false);
  Value make_struct(std::vector<Member> members, const Value* json = nullptr);
  const Value* convert_and_store(Json json);
  Value convert_json(Json json);
  Value convert_call(const ToolCall& call, size_t index);
  Value convert_properties(Json properties);
  Value convert_property(Json property);

  std::deque<JsonDocument> documents_;
  std::deque<std::vector<Value>> lists_;
  std::deque<std::vector<Member>> records_;
};

}  // namespace temper::go
