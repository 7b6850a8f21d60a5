// Template values, which behave as Python's do, and the sandbox that owns them and limits their
// cost.
#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/base/error.h"

namespace temper {
class Json;
}

namespace temper::jinja {

struct Node;

// A handle that is valid as long as its sandbox. Only a namespace is mutable.
struct Value {
  enum class Kind : uint8_t {
    undefined,  // `text` is the name that was missing.
    none,
    boolean,
    integer,
    real,
    string,
    list,
    tuple,
    dict,  // `items` contains key, value, key, value...
    name_space,
    loop,      // At iteration `integer` over `items`.
    macro,     // `node`, defined in the scope whose id is `integer`.
    function,  // `text` is its name.
  };

  Kind kind = Kind::undefined;
  bool is_markup = false;  // A string marked `safe`: text concatenated to it is HTML-escaped.
  int64_t integer = 0;
  double real = 0;
  std::string_view text;
  std::vector<Value>* items = nullptr;
  const Node* node = nullptr;

  static Value make_undefined(std::string_view name) { return {.text = name}; }
  static Value make_none() { return {.kind = Kind::none}; }
  static Value from_boolean(bool truth) {
    return {.kind = Kind::boolean, .integer = truth ? 1 : 0};
  }
  static Value from_integer(int64_t number) { return {.kind = Kind::integer, .integer = number}; }
  static Value from_real(double number) { return {.kind = Kind::real, .real = number}; }
  // `characters` must outlive the value.
  static Value from_string_view(std::string_view characters) {
    return {.kind = Kind::string, .text = characters};
  }

  bool is_undefined() const { return kind == Kind::undefined; }
  bool is_absent() const { return kind <= Kind::none; }
  bool is_integer() const { return kind == Kind::boolean || kind == Kind::integer; }
  bool is_number() const { return is_integer() || kind == Kind::real; }
  bool is_string() const { return kind == Kind::string; }
  bool is_sequence() const { return kind == Kind::list || kind == Kind::tuple; }
  bool is_true() const;

  // These throw `invalid_argument` for another kind.
  int64_t as_integer() const;
  double as_number() const;
  std::string_view as_text() const;
  [[noreturn]] void throw_type_mismatch(std::string_view expected) const;
};

// The memory and budget of one rendering. A template can access only the values passed to it. Time
// is counted in steps, so the limit is the same on every machine. Exceeding a limit throws
// `limit_exceeded`.
class Sandbox {
 public:
  static constexpr uint64_t kMaxSteps = 50'000'000;  // A real template takes about 100 a message.
  // Cumulative, over all strings and lists.
  static constexpr uint64_t kMaxBytes = uint64_t{256} << 20;
  static constexpr int kMaxDepth = 400;

  // Counts one level of recursion for its lifetime.
  class DepthGuard {
   public:
    explicit DepthGuard(Sandbox& sandbox);
    ~DepthGuard() { --sandbox_.depth_; }

   private:
    Sandbox& sandbox_;
  };

  void charge_steps(uint64_t step_count);
  // These two charge for the appended data before they append it.
  void append(std::string& text, std::string_view suffix);
  void append(std::vector<Value>& items, const Value& item);

  Value make_string(std::string text);
  Value make_container(Value::Kind kind, std::vector<Value> items);
  Value make_list(std::vector<Value> items) {
    return make_container(Value::Kind::list, std::move(items));
  }
  // Converts `json`. The result refers to the strings of its document.
  Value from_json(const Json& json);

 private:
  void charge_bytes(uint64_t bytes);

  uint64_t step_count_ = 0;
  uint64_t bytes_ = 0;
  int depth_ = 0;
  std::deque<std::string> strings_;
  std::deque<std::vector<Value>> containers_;
};

}  // namespace temper::jinja
