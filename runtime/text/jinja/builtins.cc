// Jinja's filters, tests and functions, and those that transformers adds.
#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <ctime>

#include "runtime/formats/printable.h"
#include "runtime/text/jinja/operations.h"
#include "runtime/text/unicode.h"

namespace temper::jinja {
namespace {

using Kind = Value::Kind;

// One invocation of a filter. apply() dispatches on its name.
class Filter {
 public:
  Filter(Sandbox& sandbox, std::string_view name, const Value& operand, const Arguments& arguments)
      : sandbox_(sandbox), name_(name), operand_(operand), arguments_(arguments) {}

  Value apply() {
    using Entry = std::pair<std::string_view, Value (Filter::*)()>;
    static constexpr auto kFilters = std::to_array<Entry>({
        {"trim", &Filter::apply_string_method},
        {"length", &Filter::apply_length},
        {"tojson", &Filter::apply_tojson},
        {"string", &Filter::apply_string},
        {"safe", &Filter::apply_string},
        {"default", &Filter::apply_default},
        {"d", &Filter::apply_default},
        {"count", &Filter::apply_length},
        {"upper", &Filter::apply_string_method},
        {"lower", &Filter::apply_string_method},
        {"title", &Filter::apply_string_method},
        {"capitalize", &Filter::apply_string_method},
        {"replace", &Filter::apply_string_method},
        {"escape", &Filter::apply_escape},
        {"e", &Filter::apply_escape},
        {"indent", &Filter::apply_indent},
        {"int", &Filter::apply_int_or_float},
        {"float", &Filter::apply_int_or_float},
        {"abs", &Filter::apply_abs},
        {"join", &Filter::apply_join},
        {"list", &Filter::apply_list},
        {"first", &Filter::apply_first_or_last},
        {"last", &Filter::apply_first_or_last},
        {"reverse", &Filter::apply_reverse},
        {"items", &Filter::apply_items},
        {"dictsort", &Filter::apply_sort},
        {"sort", &Filter::apply_sort},
        {"min", &Filter::apply_min_or_max},
        {"max", &Filter::apply_min_or_max},
        {"sum", &Filter::apply_sum},
        {"unique", &Filter::apply_unique},
        {"map", &Filter::apply_map},
        {"select", &Filter::apply_select_or_reject},
        {"reject", &Filter::apply_select_or_reject},
        {"selectattr", &Filter::apply_select_or_reject},
        {"rejectattr", &Filter::apply_select_or_reject},
        {"format", &Filter::apply_format},
    });
    const auto* entry = std::ranges::find(kFilters, name_, &Entry::first);
    if (entry == kFilters.end())
      fail(ErrorCode::unsupported, "there is no filter '{}'", make_printable(name_));
    return (this->*entry->second)();
  }

 private:
  std::string_view get_operand_text() { return to_text(sandbox_, operand_); }

  std::span<const Value> get_operand_items() {
    const std::span<const Value> all = get_elements(sandbox_, operand_);
    sandbox_.charge_steps(all.size());
    return all;
  }

  // Returns the attribute of `item` at `path`: one name, several joined by dots, or absent for
  // `item` itself.
  Value resolve_path(Value item, const Value& path) {
    if (!path.is_string()) return path.is_absent() ? item : look_up_item(sandbox_, item, path);
    if (path.text.find('.') == std::string_view::npos) return look_up_item(sandbox_, item, path);
    for (const Value& key :
         *call_string_method(sandbox_, "split", path.text, {{Value::from_string_view(".")}})
              ->items) {
      item = look_up_item(sandbox_, item, key);
    }
    return item;
  }

  // Returns the key by which `item` is sorted or deduplicated. `position` is that of the argument
  // case_sensitive.
  Value get_sort_key(const Value& item, const Value& path, size_t position) {
    const Value key = resolve_path(item, path);
    const bool is_case_sensitive =
        !key.is_string() || arguments_.get(position, "case_sensitive").is_true();
    return is_case_sensitive ? key : *call_string_method(sandbox_, "lower", key.text, {});
  }

  Arguments get_arguments_from(size_t position) const {
    const std::vector<Value>& all = arguments_.positional;
    return {{all.begin() + std::min<ptrdiff_t>(static_cast<ptrdiff_t>(position), std::ssize(all)),
             all.end()},
            arguments_.named};
  }

  Value apply_string_method() {
    return *call_string_method(sandbox_, name_ == "trim" ? "strip" : name_, get_operand_text(),
                               arguments_);
  }
  Value apply_tojson() { return to_json(sandbox_, operand_, arguments_); }
  Value apply_escape() { return escape_html(sandbox_, operand_); }
  Value apply_format() {
    return apply_arithmetic(sandbox_, "%", apply_string(),
                            sandbox_.make_container(Kind::tuple, arguments_.positional));
  }

  Value apply_string() {
    Value result = Value::from_string_view(get_operand_text());
    result.is_markup = name_ == "safe" || operand_.is_markup;
    return result;
  }

  Value apply_default() {
    if (arguments_.get(1, "boolean").is_true() ? operand_.is_true() : !operand_.is_undefined())
      return operand_;
    const Value given = arguments_.get(0, "default_value");
    return given.is_undefined() ? Value::from_string_view("") : given;
  }

  Value apply_length() {
    if (!operand_.is_string())
      return Value::from_integer(std::ssize(get_elements(sandbox_, operand_)));
    sandbox_.charge_steps(operand_.text.size() / 8);
    int64_t count = 0;
    for (std::string_view remaining = operand_.text; !remaining.empty(); ++count) {
      remaining.remove_prefix(unicode::decode_first_character(remaining).bytes);
    }
    return Value::from_integer(count);
  }

  Value apply_indent() {
    Value indentation = arguments_.get(0, "width");
    if (indentation.is_absent()) indentation = Value::from_integer(4);
    if (!indentation.is_string())
      indentation = apply_arithmetic(sandbox_, "*", Value::from_string_view(" "), indentation);
    const bool indents_blank = arguments_.get(2, "blank").is_true();
    const Value lines = *call_string_method(sandbox_, "split", operand_.as_text(),
                                            {{Value::from_string_view("\n")}});
    std::string result;
    for (const Value& line : *lines.items) {
      const bool is_first = &line == lines.items->data();
      if (!is_first) result += '\n';
      if (is_first ? arguments_.get(1, "first").is_true() : indents_blank || line.is_true()) {
        sandbox_.append(result, indentation.text);
      }
      result += line.text;
    }
    return sandbox_.make_string(std::move(result));
  }

  Value apply_int_or_float() {
    if (operand_.is_undefined()) operand_.throw_type_mismatch("");
    const bool is_integer = name_ == "int";
    if (is_integer && operand_.is_integer()) return Value::from_integer(operand_.integer);
    double value = operand_.is_number() ? operand_.as_number() : NAN;
    if (operand_.is_string()) {
      sandbox_.charge_steps(operand_.text.size());
      const std::string_view digits = unicode::trim_end(unicode::trim_start(operand_.text));
      if (std::from_chars(digits.begin(), digits.end(), value).ptr != digits.end()) value = NAN;
    }
    if (std::isnan(value) || (is_integer && std::abs(value) >= 0x1p63)) {
      if (const Value given = arguments_.get(0, "default"); !given.is_undefined()) return given;
      value = 0;
    }
    return is_integer ? Value::from_integer(static_cast<int64_t>(value)) : Value::from_real(value);
  }

  Value apply_abs() {
    return apply_arithmetic(sandbox_, "*", Value::from_integer(operand_.as_number() < 0 ? -1 : 1),
                            operand_);
  }

  Value apply_join() {
    std::vector<Value> parts;
    for (const Value& item : get_operand_items()) {
      parts.push_back(Value::from_string_view(
          to_text(sandbox_, resolve_path(item, arguments_.get(1, "attribute")))));
    }
    return *call_string_method(sandbox_, "join", to_text(sandbox_, arguments_.get(0, "d")),
                               {{sandbox_.make_list(std::move(parts))}});
  }

  Value apply_list() {
    const std::span<const Value> all = get_operand_items();
    return sandbox_.make_list({all.begin(), all.end()});
  }

  Value apply_first_or_last() {
    const std::span<const Value> all = get_elements(sandbox_, operand_);
    if (all.empty()) return Value::make_undefined(name_);
    return name_ == "first" ? all.front() : all.back();
  }

  Value apply_reverse() {
    return slice_value(sandbox_, operand_.is_string() ? operand_ : apply_list(), {}, {},
                       Value::from_integer(-1));
  }

  Value apply_items() {
    if (operand_.is_undefined()) return sandbox_.make_list({});
    if (operand_.kind != Kind::dict) operand_.throw_type_mismatch("a dict");
    return *call_method(sandbox_, "items", operand_, {});
  }

  Value apply_sort() {
    const bool is_dict = name_ == "dictsort";
    const Value path = is_dict
                           ? Value::from_integer(arguments_.get(1, "by").text == "value" ? 1 : 0)
                           : arguments_.get(2, "attribute");
    const bool is_reversed = arguments_.get(is_dict ? 2 : 0, "reverse").is_true();
    const Value sorted = is_dict ? apply_items() : apply_list();
    std::vector<std::pair<Value, Value>> keyed;
    for (const Value& item : *sorted.items)
      keyed.emplace_back(get_sort_key(item, path, is_dict ? 0 : 1), item);
    std::ranges::stable_sort(keyed, [&](const auto& left, const auto& right) {
      return apply_comparison(sandbox_, is_reversed ? ">" : "<", left.first, right.first);
    });
    std::ranges::transform(keyed, sorted.items->begin(), &std::pair<Value, Value>::second);
    return sorted;
  }

  Value apply_min_or_max() {
    const auto get_key = [&](const Value& item) {
      return get_sort_key(item, arguments_.get(1, "attribute"), 0);
    };
    Value best = Value::make_undefined(name_);
    for (const Value& item : get_operand_items()) {
      if (best.is_undefined() ||
          apply_comparison(sandbox_, name_ == "min" ? "<" : ">", get_key(item), get_key(best)))
        best = item;
    }
    return best;
  }

  Value apply_sum() {
    Value total = arguments_.get(1, "start");
    if (total.is_undefined()) total = Value::from_integer(0);
    for (const Value& item : get_operand_items()) {
      total = apply_arithmetic(sandbox_, "+", total,
                               resolve_path(item, arguments_.get(0, "attribute")));
    }
    return total;
  }

  Value apply_unique() {
    std::vector<Value> seen;
    std::vector<Value> retained;
    for (const Value& item : get_operand_items()) {
      set_entry(sandbox_, seen, get_sort_key(item, arguments_.get(1, "attribute"), 0), {});
      if (seen.size() > 2 * retained.size()) retained.push_back(item);
    }
    return sandbox_.make_list(std::move(retained));
  }

  Value apply_map() {
    std::vector<Value> results;
    for (const Value& item : operand_.is_true() ? get_operand_items() : std::span<const Value>()) {
      if (arguments_.positional.empty()) {
        const Value found = resolve_path(item, arguments_.get(0, "attribute"));
        results.push_back(found.is_undefined() ? arguments_.get(0, "default") : found);
      } else {
        results.push_back(
            call_filter(sandbox_, arguments_.get(0).as_text(), item, get_arguments_from(1)));
      }
    }
    return sandbox_.make_list(std::move(results));
  }

  Value apply_select_or_reject() {
    const size_t test_position = name_.ends_with("attr") ? 1 : 0;
    const Value test = arguments_.get(test_position);
    std::vector<Value> retained;
    for (const Value& item : operand_.is_true() ? get_operand_items() : std::span<const Value>()) {
      const Value tested = test_position == 1 ? resolve_path(item, arguments_.get(0)) : item;
      const bool passes = test.is_undefined() ? tested.is_true()
                                              : call_test(sandbox_, test.as_text(), tested,
                                                          get_arguments_from(test_position + 1));
      if (passes == name_.starts_with("select")) retained.push_back(item);
    }
    return sandbox_.make_list(std::move(retained));
  }

  Sandbox& sandbox_;
  std::string_view name_;
  const Value& operand_;
  const Arguments& arguments_;
};

// Applies the type test `name` to `operand`. Returns nullopt if `name` is not a type test.
std::optional<bool> apply_type_test(std::string_view name, const Value& operand) {
  const Kind kind = operand.kind;
  const bool is_iterable = operand.is_undefined() || (kind >= Kind::string && kind <= Kind::dict);
  const std::pair<std::string_view, bool> results[] = {
      {"defined", !operand.is_undefined()},
      {"undefined", operand.is_undefined()},
      {"none", kind == Kind::none},
      {"string", operand.is_string()},
      {"mapping", kind == Kind::dict},
      {"iterable", is_iterable},
      {"sequence", is_iterable},
      {"number", operand.is_number()},
      {"integer", kind == Kind::integer},
      {"float", kind == Kind::real},
      {"boolean", kind == Kind::boolean},
      {"true", kind == Kind::boolean && operand.integer == 1},
      {"false", kind == Kind::boolean && operand.integer == 0},
      {"callable", kind >= Kind::macro},
  };
  for (const auto& [test, result] : results) {
    if (test == name) return result;
  }
  return std::nullopt;
}

Value make_range(Sandbox& sandbox, const Arguments& arguments) {
  constexpr size_t kMaxLength = 100'000;  // As in Jinja's own sandbox.
  const size_t count = arguments.positional.size();
  const int64_t stop = arguments.get(count > 1 ? 1 : 0).as_integer();
  const int64_t step = count > 2 ? arguments.get(2).as_integer() : 1;
  if (step == 0) fail(ErrorCode::invalid_argument, "a range's step cannot be zero");
  std::vector<Value> numbers;
  for (__int128_t number = count > 1 ? arguments.get(0).as_integer() : 0;
       step > 0 ? number < stop : number > stop; number += step) {
    if (numbers.size() == kMaxLength)
      fail(ErrorCode::limit_exceeded, "a range is longer than {}", kMaxLength);
    numbers.push_back(Value::from_integer(static_cast<int64_t>(number)));
  }
  return sandbox.make_list(std::move(numbers));
}

Value format_current_time(Sandbox& sandbox, std::string_view format) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 256> text{};
  const std::string terminated(format.substr(0, text.size()));
  return sandbox.make_string(
      {text.data(), std::strftime(text.data(), text.size(), terminated.c_str(), &local)});
}

}  // namespace

Value call_filter(Sandbox& sandbox, std::string_view name, const Value& operand,
                  const Arguments& arguments) {
  const Sandbox::DepthGuard depth_guard(sandbox);
  sandbox.charge_steps(4 + arguments.positional.size() + arguments.named.size());
  return Filter(sandbox, name, operand, arguments).apply();
}

bool call_test(Sandbox& sandbox, std::string_view name, const Value& operand,
               const Arguments& arguments) {
  sandbox.charge_steps(4 + arguments.positional.size() + arguments.named.size());
  if (const std::optional<bool> result = apply_type_test(name, operand)) return *result;
  const Value other = arguments.get(0);
  if (name == "sameas") return operand.kind == other.kind && is_equal(sandbox, operand, other);
  if (name == "even" || name == "odd" || name == "divisibleby") {
    const Value divisor = name == "divisibleby" ? other : Value::from_integer(2);
    return apply_arithmetic(sandbox, "%", operand, divisor).is_true() == (name == "odd");
  }
  constexpr std::pair<std::string_view, std::string_view> kComparisons[] = {
      {"equalto", "=="}, {"eq", "=="}, {"ne", "!="},         {"lt", "<"},  {"lessthan", "<"},
      {"le", "<="},      {"gt", ">"},  {"greaterthan", ">"}, {"ge", ">="}, {"in", "in"}};
  for (const auto& [word, operator_text] : kComparisons) {
    if (name == word || name == operator_text)
      return apply_comparison(sandbox, operator_text, operand, other);
  }
  fail(ErrorCode::unsupported, "there is no test '{}'", make_printable(name));
}

std::optional<Value> call_method(Sandbox& sandbox, std::string_view name, const Value& object,
                                 const Arguments& arguments) {
  if (object.is_string()) return call_string_method(sandbox, name, object.text, arguments);
  if (object.kind == Kind::loop && name == "cycle" && !arguments.positional.empty()) {
    return arguments.positional[object.integer % std::ssize(arguments.positional)];
  }
  if (object.kind != Kind::dict) return std::nullopt;
  if (name == "get") {
    if (const Value found = look_up_item(sandbox, object, arguments.get(0)); !found.is_undefined())
      return found;
    return arguments.positional.size() > 1 ? arguments.get(1) : Value::make_none();
  }
  if (name != "items" && name != "keys" && name != "values") return std::nullopt;
  std::vector<Value> items;
  for (auto entry = object.items->begin(); entry != object.items->end(); entry += 2) {
    items.push_back(name == "items" ? sandbox.make_container(Kind::tuple, {entry, entry + 2})
                                    : entry[name == "keys" ? 0 : 1]);
  }
  return sandbox.make_list(std::move(items));
}

bool is_function(std::string_view name) {
  return name == "range" || name == "namespace" || name == "dict" || name == "raise_exception" ||
         name == "strftime_now";
}

Value call_function(Sandbox& sandbox, std::string_view name, const Arguments& arguments) {
  const Value first = arguments.get(0);
  if (name == "range") return make_range(sandbox, arguments);
  if (name == "strftime_now") return format_current_time(sandbox, first.as_text());
  if (name == "raise_exception")
    fail(ErrorCode::invalid_argument, "{}", make_printable(to_text(sandbox, first)));
  std::vector<Value> entries = first.kind == Kind::dict ? *first.items : std::vector<Value>();
  for (size_t index = 0; index < arguments.named.size(); index += 2) {
    set_entry(sandbox, entries, arguments.named[index], arguments.named[index + 1]);
  }
  return sandbox.make_container(name == "dict" ? Kind::dict : Kind::name_space, std::move(entries));
}

}  // namespace temper::jinja
