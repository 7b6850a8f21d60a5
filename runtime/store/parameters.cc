#include "runtime/store/parameters.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <limits>
#include <optional>

#include "runtime/base/error.h"
#include "runtime/base/letter_case.h"
#include "runtime/formats/json_writer.h"
#include "runtime/formats/printable.h"

namespace temper {
namespace {

using Strings = std::vector<std::string>;

enum class Type { boolean, integer, real, strings, deprecated };

struct ParameterSpec {
  std::string_view name;
  Type type;
  double min = -std::numeric_limits<double>::infinity();
  double max = std::numeric_limits<double>::infinity();
};

constexpr double kMaxMagnitude = 1e6;

constexpr auto kParameterSpecs = std::to_array<ParameterSpec>({
    {"draft_num_predict", Type::integer},
    {"frequency_penalty", Type::real, -kMaxMagnitude, kMaxMagnitude},
    {"main_gpu", Type::integer},
    {"min_p", Type::real, 0, 1},
    {"num_batch", Type::integer},
    {"num_ctx", Type::integer},
    {"num_gpu", Type::integer},
    {"num_keep", Type::integer},
    {"num_predict", Type::integer},
    {"num_thread", Type::integer},
    {"presence_penalty", Type::real, -kMaxMagnitude, kMaxMagnitude},
    {"repeat_last_n", Type::integer, -1, INT32_MAX},
    {"repeat_penalty", Type::real, 1 / kMaxMagnitude, kMaxMagnitude},
    {"seed", Type::integer},
    {"stop", Type::strings},
    {"temperature", Type::real, 0, kMaxMagnitude},
    {"top_k", Type::integer},
    {"top_p", Type::real, 0, 1},
    {"typical_p", Type::real, 0, 1},
    {"use_mmap", Type::boolean},
    // Existing Modelfiles and clients still have these, which Ollama no longer reads.
    {"embedding_only", Type::deprecated},
    {"f16_kv", Type::deprecated},
    {"logits_all", Type::deprecated},
    {"low_vram", Type::deprecated},
    {"mirostat", Type::deprecated},
    {"mirostat_eta", Type::deprecated},
    {"mirostat_tau", Type::deprecated},
    {"numa", Type::deprecated},
    {"penalize_newline", Type::deprecated},
    {"tfs_z", Type::deprecated},
    {"use_mlock", Type::deprecated},
    {"vocab_only", Type::deprecated},
});

const ParameterSpec* find_parameter_spec(std::string_view name) {
  const auto* spec = std::ranges::find(kParameterSpecs, name, &ParameterSpec::name);
  return spec == kParameterSpecs.end() ? nullptr : spec;
}

std::optional<Type> find_parameter_type(std::string_view name) {
  const ParameterSpec* spec = find_parameter_spec(name);
  return spec == nullptr ? std::nullopt : std::optional(spec->type);
}

// Also accepts a real number, because some clients write every number that way.
int64_t read_integer(Json value) {
  if (value.get_kind() != Json::Kind::real) return value.get_integer();
  if (std::abs(value.get_number()) >= 0x1p63) value.throw_invalid("is too large");
  return static_cast<int64_t>(value.get_number());
}

Strings read_strings(Json list) {
  Strings strings;
  for (const Json item : list) strings.emplace_back(item.get_string());
  return strings;
}

template <class Number>
Number parse_number(std::string_view name, std::string_view text, std::string_view example) {
  Number number{};
  const char* const end = text.data() + text.size();
  const std::from_chars_result result =
      std::from_chars(text.data() + (text.starts_with('+') ? 1 : 0), end, number);
  if (result.ec != std::errc() || result.ptr != end || !std::isfinite(number)) {
    fail(ErrorCode::invalid_argument, "{} is '{}', but takes {}", name, make_printable(text),
         example);
  }
  return number;
}

bool parse_boolean(std::string_view name, std::string_view text) {
  if (to_lower_case(text) == "true" || text == "1") return true;
  if (to_lower_case(text) == "false" || text == "0") return false;
  fail(ErrorCode::invalid_argument, "{} is '{}', but takes true or false", name,
       make_printable(text));
}

JsonText value_to_json(const ParameterValue& value) {
  if (const auto* strings = std::get_if<Strings>(&value)) return JsonText::make_array(*strings);
  if (const auto* integer = std::get_if<int64_t>(&value)) return *integer;
  if (const auto* real = std::get_if<double>(&value)) return *real;
  return std::get<bool>(value);
}

}  // namespace

bool is_parameter_name(std::string_view name) { return find_parameter_spec(name) != nullptr; }

bool is_effective_parameter(std::string_view name) {
  return find_parameter_type(name).value_or(Type::deprecated) != Type::deprecated;
}

void check_parameter_range(std::string_view name, double value) {
  const ParameterSpec* spec = find_parameter_spec(name);
  if (spec == nullptr || (value >= spec->min && value <= spec->max)) return;
  fail(ErrorCode::invalid_argument, "{} is {}, and must be from {} to {}", name, value, spec->min,
       spec->max);
}

void check_parameter_ranges(const Parameters& parameters) {
  for (const auto& [name, value] : parameters) {
    if (const auto* real = std::get_if<double>(&value)) check_parameter_range(name, *real);
    if (const auto* integer = std::get_if<int64_t>(&value)) {
      check_parameter_range(name, static_cast<double>(*integer));
    }
  }
}

Parameters read_parameters(Json object) {
  if (!object.is_null() && object.get_kind() != Json::Kind::object)
    object.throw_invalid("is not an object");
  Parameters parameters;
  for (const Json value : object) {
    if (value.is_null()) continue;
    const std::string name(value.get_key());
    switch (find_parameter_type(name).value_or(Type::deprecated)) {
      case Type::boolean: parameters[name] = value.get_boolean(); break;
      case Type::integer: parameters[name] = read_integer(value); break;
      case Type::real: parameters[name] = value.get_number(); break;
      case Type::strings: parameters[name] = read_strings(value); break;
      case Type::deprecated: break;
    }
  }
  return parameters;
}

std::string to_json(const Parameters& parameters) {
  JsonObjectText object;
  for (const auto& [name, value] : parameters) object.add_member(name, value_to_json(value));
  return object.get_text();
}

void add_parameter(Parameters& parameters, std::string_view name, std::string_view value) {
  const std::optional<Type> type = find_parameter_type(name);
  if (!type) {
    std::string names;
    for (const ParameterSpec& spec : kParameterSpecs) {
      if (spec.type != Type::deprecated) names.append(" ").append(spec.name);
    }
    fail(ErrorCode::invalid_argument, "unknown parameter '{}'; there are:{}", make_printable(name),
         names);
  }
  const std::string key(name);
  switch (*type) {
    case Type::boolean: parameters[key] = parse_boolean(name, value); break;
    case Type::integer:
      parameters[key] = parse_number<int64_t>(name, value, "an integer such as 4096");
      break;
    case Type::real:
      parameters[key] = parse_number<double>(name, value, "a number such as 0.5");
      break;
    case Type::strings:
      std::get<Strings>(parameters.try_emplace(key, Strings()).first->second).emplace_back(value);
      break;
    case Type::deprecated: break;
  }
  check_parameter_ranges(parameters);
}

std::vector<ParameterText> format_parameters(const Parameters& parameters) {
  std::vector<ParameterText> lines;
  for (const auto& [name, value] : parameters) {
    if (const auto* strings = std::get_if<Strings>(&value)) {
      for (const std::string& string : *strings)
        lines.push_back({name, JsonText(string).get_text()});
    } else {
      lines.push_back({name, value_to_json(value).get_text()});
    }
  }
  return lines;
}

}  // namespace temper
