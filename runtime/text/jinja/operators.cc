#include <algorithm>
#include <cmath>

#include "runtime/base/arithmetic.h"
#include "runtime/text/jinja/operations.h"
#include "runtime/text/unicode.h"

namespace temper::jinja {
namespace {

using Kind = Value::Kind;

constexpr size_t kComparedBytesPerStep = 64;

// Returns the index in `entries` of the value for `key`, or entries.size() if there is none.
size_t find_entry(Sandbox& sandbox, std::span<const Value> entries, const Value& key) {
  for (size_t index = 0; index < entries.size(); index += 2) {
    if (is_equal(sandbox, entries[index], key)) return index + 1;
  }
  return entries.size();
}

bool contains_value(Sandbox& sandbox, const Value& container, const Value& element) {
  if (container.is_string()) {
    return find_text(sandbox, container.text, element.as_text()) != std::string_view::npos;
  }
  if (container.kind == Kind::dict) {
    return find_entry(sandbox, *container.items, element) < container.items->size();
  }
  return std::ranges::any_of(get_elements(sandbox, container),
                             [&](const Value& item) { return is_equal(sandbox, item, element); });
}

Value join_strings(Sandbox& sandbox, std::string_view left, std::string_view right) {
  return sandbox.make_string(std::string(left).append(right));
}

Value concatenate_values(Sandbox& sandbox, const Value& left, const Value& right) {
  if (left.is_string()) {
    const bool is_markup = left.is_markup || right.is_markup;
    const auto get_operand_text = [&](const Value& value) {
      const std::string_view text = value.as_text();
      return is_markup ? escape_html(sandbox, value).text : text;
    };
    Value sum = join_strings(sandbox, get_operand_text(left), get_operand_text(right));
    sum.is_markup = is_markup;
    return sum;
  }
  if (right.kind != left.kind) right.throw_type_mismatch("a sequence of the same kind");
  std::vector<Value> items = *left.items;
  items.insert(items.end(), right.items->begin(), right.items->end());
  return sandbox.make_container(left.kind, std::move(items));
}

Value repeat_value(Sandbox& sandbox, const Value& part, int64_t repeat_count) {
  std::string text;
  std::vector<Value> items;
  for (; repeat_count > 0 && part.is_true(); --repeat_count) {
    if (part.is_string()) {
      sandbox.append(text, part.text);
    } else {
      for (const Value& item : *part.items) sandbox.append(items, item);
    }
  }
  return part.is_string() ? sandbox.make_string(std::move(text))
                          : sandbox.make_container(part.kind, std::move(items));
}

// Applies `operator_text` with Python's integer semantics. Returns nullopt on overflow.
std::optional<int64_t> apply_integer_arithmetic(std::string_view operator_text, int64_t left,
                                                int64_t right) {
  if (operator_text == "+") return checked_add(left, right);
  if (operator_text == "*") return checked_multiply(left, right);
  if (operator_text == "-") return right == INT64_MIN ? std::nullopt : checked_add(left, -right);
  if (operator_text == "**") {
    if (left >= -1 && left <= 1 && right > 2) right = 2 - right % 2;
    std::optional<int64_t> power = 1;
    for (; power && right > 0; --right) power = checked_multiply(*power, left);
    return power;
  }
  if (right == -1) return operator_text == "%" ? 0 : checked_multiply(left, right);
  const bool rounds_down = left % right != 0 && (left < 0) != (right < 0);
  return operator_text == "%" ? left % right + (rounds_down ? right : 0)
                              : left / right - (rounds_down ? 1 : 0);
}

double apply_float_arithmetic(std::string_view operator_text, double left, double right) {
  if (operator_text == "+") return left + right;
  if (operator_text == "-") return left - right;
  if (operator_text == "*") return left * right;
  if (operator_text == "/") return left / right;
  if (operator_text == "**") return std::pow(left, right);
  return operator_text == "//" ? std::floor(left / right) : left - std::floor(left / right) * right;
}

// Implements Python's `format % values`, for %s and %d.
Value format_percent(Sandbox& sandbox, std::string_view format, const Value& values) {
  std::span<const Value> remaining =
      values.kind == Kind::tuple ? *values.items : std::span(&values, 1);
  std::string text;
  for (size_t index = format.find('%'); index != std::string_view::npos; index = format.find('%')) {
    const std::string_view code = format.substr(index + 1, 1);
    sandbox.append(text, format.substr(0, code == "%" ? index + 1 : index));
    if (code != "%") {
      if ((code != "s" && code != "d") || remaining.empty()) {
        fail(ErrorCode::invalid_argument, "a format takes %s, %d and %%, and a value for each");
      }
      sandbox.append(text, to_text(sandbox, remaining.front()));
      remaining = remaining.subspan(1);
    }
    format.remove_prefix(index + 2);
  }
  return sandbox.make_string(text.append(format));
}

Value get_loop_attribute(const Value& loop, std::string_view name) {
  const int64_t iteration = loop.integer;
  const int64_t length = std::ssize(*loop.items);
  if (name == "index0") return Value::from_integer(iteration);
  if (name == "index") return Value::from_integer(iteration + 1);
  if (name == "first") return Value::from_boolean(iteration == 0);
  if (name == "last") return Value::from_boolean(iteration == length - 1);
  if (name == "length") return Value::from_integer(length);
  if (name == "revindex") return Value::from_integer(length - iteration);
  if (name == "revindex0") return Value::from_integer(length - iteration - 1);
  if (name == "previtem" && iteration > 0) return (*loop.items)[iteration - 1];
  if (name == "nextitem" && iteration + 1 < length) return (*loop.items)[iteration + 1];
  return Value::make_undefined(name);
}

struct SliceRange {
  int64_t first;
  int64_t end;
  int64_t step;

  SliceRange(int64_t size, const Value& start, const Value& stop, const Value& stride)
      : step(stride.is_absent() ? 1 : std::clamp(stride.as_integer(), -size - 1, size + 1)) {
    if (step == 0) fail(ErrorCode::invalid_argument, "a slice's step cannot be zero");
    const int64_t low = step < 0 ? -1 : 0;
    const auto resolve_bound = [&](const Value& value, bool is_high) {
      if (value.is_absent()) return is_high ? size + low : low;
      return std::clamp(value.as_integer() + (value.integer < 0 ? size : 0), low, size + low);
    };
    first = resolve_bound(start, step < 0);
    end = resolve_bound(stop, step > 0);
  }

  bool contains(int64_t index) const { return step > 0 ? index < end : index > end; }
};

Value slice_text(Sandbox& sandbox, std::string_view text, const Value& start, const Value& stop,
                 const Value& step) {
  sandbox.charge_steps(text.size() / 8);
  std::vector<uint32_t> offsets = {0};
  while (offsets.back() < text.size()) {
    offsets.push_back(offsets.back() +
                      unicode::decode_first_character(text.substr(offsets.back())).bytes);
  }
  const SliceRange range(std::ssize(offsets) - 1, start, stop, step);
  std::string part;
  for (int64_t index = range.first; range.contains(index); index += range.step) {
    part += text.substr(offsets[index], offsets[index + 1] - offsets[index]);
  }
  return sandbox.make_string(std::move(part));
}

}  // namespace

Value Arguments::get(size_t position, std::string_view name) const {
  if (position < positional.size()) return positional[position];
  for (size_t index = 0; index < named.size(); index += 2) {
    if (named[index].text == name) return named[index + 1];
  }
  return Value::make_undefined(name.empty() ? "an argument" : name);
}

bool is_equal(Sandbox& sandbox, const Value& left, const Value& right) {
  const Sandbox::DepthGuard depth_guard(sandbox);
  if (left.is_integer() && right.is_integer()) return left.integer == right.integer;
  if (left.is_number() && right.is_number()) return left.as_number() == right.as_number();
  if (left.kind != right.kind) return false;
  if (left.is_absent()) return true;
  if (left.items == nullptr) {
    sandbox.charge_steps(std::min(left.text.size(), right.text.size()) / kComparedBytesPerStep);
    return left.text == right.text && left.node == right.node;
  }
  if (left.kind > Kind::dict) return left.items == right.items;
  const std::vector<Value>& left_items = *left.items;
  const std::vector<Value>& right_items = *right.items;
  if (left_items.size() != right_items.size()) return false;
  const bool is_dict = left.kind == Kind::dict;
  for (size_t index = is_dict ? 1 : 0; index < left_items.size(); index += is_dict ? 2 : 1) {
    const size_t other = is_dict ? find_entry(sandbox, right_items, left_items[index - 1]) : index;
    if (other == right_items.size() || !is_equal(sandbox, left_items[index], right_items[other]))
      return false;
  }
  return true;
}

bool is_less(Sandbox& sandbox, const Value& left, const Value& right) {
  const Sandbox::DepthGuard depth_guard(sandbox);
  if (left.is_string()) {
    sandbox.charge_steps(left.text.size() / kComparedBytesPerStep);
    return left.text < right.as_text();
  }
  if (left.is_integer() && right.is_integer()) return left.integer < right.integer;
  if (!left.is_sequence() || !right.is_sequence()) return left.as_number() < right.as_number();
  return std::ranges::lexicographical_compare(
      *left.items, *right.items,
      [&](const Value& first, const Value& second) { return is_less(sandbox, first, second); });
}

bool apply_comparison(Sandbox& sandbox, std::string_view operator_text, const Value& left,
                      const Value& right) {
  if (operator_text == "==" || operator_text == "!=")
    return is_equal(sandbox, left, right) == (operator_text == "==");
  if (operator_text.ends_with("in"))
    return contains_value(sandbox, right, left) == (operator_text == "in");
  if (operator_text == "<" || operator_text == ">=")
    return is_less(sandbox, left, right) == (operator_text == "<");
  return is_less(sandbox, right, left) == (operator_text == ">");
}

Value apply_arithmetic(Sandbox& sandbox, std::string_view operator_text, const Value& left,
                       const Value& right) {
  const auto is_repeatable = [](const Value& value) {
    return value.is_string() || value.is_sequence();
  };
  if (operator_text == "~")
    return join_strings(sandbox, to_text(sandbox, left), to_text(sandbox, right));
  if (operator_text == "+" && is_repeatable(left)) return concatenate_values(sandbox, left, right);
  if (operator_text == "*" && is_repeatable(left))
    return repeat_value(sandbox, left, right.as_integer());
  if (operator_text == "*" && is_repeatable(right))
    return repeat_value(sandbox, right, left.as_integer());
  if (operator_text == "%" && left.is_string()) return format_percent(sandbox, left.text, right);
  if ((operator_text.front() == '/' || operator_text == "%") && right.as_number() == 0) {
    fail(ErrorCode::invalid_argument, "division by zero");
  }
  if (!left.is_integer() || !right.is_integer() || operator_text == "/" ||
      (operator_text == "**" && right.integer < 0)) {
    return Value::from_real(
        apply_float_arithmetic(operator_text, left.as_number(), right.as_number()));
  }
  const std::optional<int64_t> result =
      apply_integer_arithmetic(operator_text, left.integer, right.integer);
  if (!result) fail(ErrorCode::limit_exceeded, "an integer needs more than 64 bits");
  return Value::from_integer(*result);
}

std::span<const Value> get_elements(Sandbox& sandbox, const Value& value) {
  if (value.is_sequence()) return *value.items;
  std::vector<Value> items;
  if (value.kind == Kind::dict) {
    for (size_t index = 0; index < value.items->size(); index += 2)
      items.push_back((*value.items)[index]);
  } else if (value.is_string()) {
    for (std::string_view remaining = value.text; !remaining.empty();
         remaining.remove_prefix(items.back().text.size())) {
      sandbox.append(items, Value::from_string_view(remaining.substr(
                                0, unicode::decode_first_character(remaining).bytes)));
    }
  } else if (!value.is_undefined()) {
    value.throw_type_mismatch("something to iterate over");
  }
  return *sandbox.make_list(std::move(items)).items;
}

Value look_up_item(Sandbox& sandbox, const Value& object, const Value& key) {
  if (object.is_undefined()) object.throw_type_mismatch("");
  if (object.kind == Kind::loop) return get_loop_attribute(object, key.text);
  if (object.kind == Kind::dict || object.kind == Kind::name_space) {
    const size_t index = find_entry(sandbox, *object.items, key);
    if (index < object.items->size()) return (*object.items)[index];
  } else if (object.is_sequence() && key.is_integer()) {
    const int64_t index = key.integer + (key.integer < 0 ? std::ssize(*object.items) : 0);
    if (index >= 0 && index < std::ssize(*object.items)) return (*object.items)[index];
  } else if (object.is_string() && key.is_integer() && key.integer < INT64_MAX) {
    const Value stop =
        key.integer == -1 ? Value::make_none() : Value::from_integer(key.integer + 1);
    const Value character = slice_text(sandbox, object.text, key, stop, {});
    if (character.is_true()) return character;
  }
  return Value::make_undefined(key.is_string() ? key.text : "the element");
}

void set_entry(Sandbox& sandbox, std::vector<Value>& entries, const Value& key,
               const Value& value) {
  if (const size_t index = find_entry(sandbox, entries, key); index < entries.size()) {
    entries[index] = value;
  } else {
    entries.insert(entries.end(), {key, value});
  }
}

Value slice_value(Sandbox& sandbox, const Value& object, const Value& start, const Value& stop,
                  const Value& step) {
  if (object.is_string()) return slice_text(sandbox, object.text, start, stop, step);
  if (!object.is_sequence()) object.throw_type_mismatch("a list or a string");
  const SliceRange range(std::ssize(*object.items), start, stop, step);
  std::vector<Value> items;
  for (int64_t index = range.first; range.contains(index); index += range.step) {
    items.push_back((*object.items)[index]);
  }
  return sandbox.make_container(object.kind, std::move(items));
}

}  // namespace temper::jinja
