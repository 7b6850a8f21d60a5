#include "runtime/text/jinja/value.h"

#include <array>

#include "runtime/base/units.h"
#include "runtime/formats/json.h"
#include "runtime/formats/printable.h"

namespace temper::jinja {

bool Value::is_true() const {
  if (is_absent()) return false;
  if (is_number()) return as_number() != 0;
  if (is_string()) return !text.empty();
  return kind > Kind::dict || !items->empty();
}

void Value::throw_type_mismatch(std::string_view expected) const {
  constexpr std::array kNames = {"",         "none",    "a boolean", "an integer", "a float",
                                 "a string", "a list",  "a tuple",   "a dict",     "a namespace",
                                 "a loop",   "a macro", "a function"};
  if (is_undefined()) fail(ErrorCode::invalid_argument, "'{}' is undefined", make_printable(text));
  fail(ErrorCode::invalid_argument, "expected {}, found {}", expected,
       kNames[static_cast<size_t>(kind)]);
}

int64_t Value::as_integer() const {
  if (!is_integer()) throw_type_mismatch("an integer");
  return integer;
}

double Value::as_number() const {
  if (!is_number()) throw_type_mismatch("a number");
  return kind == Kind::real ? real : static_cast<double>(integer);
}

std::string_view Value::as_text() const {
  if (!is_string()) throw_type_mismatch("a string");
  return text;
}

Sandbox::DepthGuard::DepthGuard(Sandbox& sandbox) : sandbox_(sandbox) {
  sandbox.charge_steps(1);
  if (sandbox.depth_ == kMaxDepth) {
    fail(ErrorCode::limit_exceeded, "calls or values are nested more than {} deep", kMaxDepth);
  }
  ++sandbox.depth_;
}

void Sandbox::charge_steps(uint64_t step_count) {
  step_count_ += step_count;
  if (step_count_ > kMaxSteps)
    fail(ErrorCode::limit_exceeded, "it takes more than {} steps", kMaxSteps);
}

void Sandbox::charge_bytes(uint64_t bytes) {
  charge_steps(1);
  bytes_ += bytes;
  if (bytes_ > kMaxBytes) {
    fail(ErrorCode::limit_exceeded, "it allocates more than {} of text and lists",
         format_bytes(kMaxBytes));
  }
}

void Sandbox::append(std::string& text, std::string_view suffix) {
  charge_bytes(suffix.size());
  text += suffix;
}

void Sandbox::append(std::vector<Value>& items, const Value& item) {
  charge_bytes(sizeof(Value));
  items.push_back(item);
}

Value Sandbox::make_string(std::string text) {
  charge_bytes(sizeof(std::string) + text.size());
  return Value::from_string_view(strings_.emplace_back(std::move(text)));
}

Value Sandbox::make_container(Value::Kind kind, std::vector<Value> items) {
  charge_bytes(sizeof(Value) * (items.size() + 1));
  return {.kind = kind, .items = &containers_.emplace_back(std::move(items))};
}

Value Sandbox::from_json(const Json& json) {
  switch (json.get_kind()) {
    case Json::Kind::null: return Value::make_none();
    case Json::Kind::boolean: return Value::from_boolean(json.get_boolean());
    case Json::Kind::integer: return Value::from_integer(json.get_integer());
    case Json::Kind::real: return Value::from_real(json.get_number());
    case Json::Kind::string: return Value::from_string_view(json.get_string());
    case Json::Kind::list:
    case Json::Kind::object: break;
  }
  const bool is_object = json.get_kind() == Json::Kind::object;
  std::vector<Value> items;
  for (const Json child : json) {
    if (is_object) items.push_back(Value::from_string_view(child.get_key()));
    items.push_back(from_json(child));
  }
  return make_container(is_object ? Value::Kind::dict : Value::Kind::list, std::move(items));
}

}  // namespace temper::jinja
