#include "fuzz/check/result.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "runtime/formats/strict_json.h"

namespace temper::fuzz {
namespace {

DotUse read_dot_use(const JsonValue& value) {
  JsonObject object(value);
  return {object.require("kernel").get_string(),
          object.require("precision").get_enum(Precision::tf32x3)};
}

KernelUse read_kernel_use(const JsonValue& value) {
  JsonObject object(value);
  KernelUse use{object.require("kernel").get_string(), object.require("capability").get_string(),
                object.require("precision").get_enum(Precision::tf32x3),
                object.require("error_ratio").get_number()};
  object.read("family", use.family, &JsonValue::get_string);
  return use;
}

// One entry of `checked_ops`: [op, type, size class].
CheckedOp read_checked_op(const JsonValue& value) {
  const std::vector<JsonValue> items = value.get_items();
  if (items.size() != 3) value.throw_expected("an op, a type and a size class");
  return {items[0].get_enum(kLastOp), items[1].get_enum(ElementType::q8_activation),
          items[2].get_enum(kLastSizeClass)};
}

JsonText format_checked_op(const CheckedOp& checked_op) {
  return JsonText::make_array(std::array{get_name(checked_op.op), get_name(checked_op.type),
                                         get_name(checked_op.size_class)});
}

WrongValue read_wrong_value(const JsonValue& value) {
  JsonObject object(value);
  return {object.require("element").get_integer(), object.require("actual").get_number(),
          object.require("expected").get_number(), object.require("wrong_count").get_integer()};
}

using GpuSeconds = std::pair<std::string, double>;

GpuSeconds read_gpu_seconds(const JsonValue& value) {
  const std::vector<JsonValue> items = value.get_items();
  if (items.size() != 2) value.throw_expected("a GPU and a number of seconds");
  return {items[0].get_string(), items[1].get_number()};
}

// JSON has no infinity or NaN, so those are strings.
JsonText format_number(double value) {
  if (std::isfinite(value)) return value;
  return std::isnan(value) ? "nan" : fmt::to_string(value);
}

// Writes nothing for the first enumerator, `none`.
template <class Enum>
void add_enum_member(JsonObjectText& object, std::string_view key, Enum value) {
  if (value != Enum::none) object.add_member(key, get_name(value));
}

template <class Enum>
void read_enum_member(JsonObject& object, std::string_view key, Enum& target, Enum last) {
  object.read(key, target, [&](const JsonValue& name) { return name.get_enum(last); });
}

std::optional<Outcome> read_outcome(const JsonValue& value) {
  if (value.is_null()) return std::nullopt;
  const std::optional<Outcome> outcome = parse_outcome(value.get_string());
  if (!outcome) value.throw_expected("\"ok\", an error code or null");
  return outcome;
}

// Written only if not empty.
constexpr std::pair<std::string_view, std::string Result::*> kOptionalStringFields[] = {
    {"node", &Result::node},     {"op", &Result::op},   {"kernel", &Result::kernel},
    {"device", &Result::device}, {"log", &Result::log},
};

constexpr std::pair<std::string_view, uint64_t Result::*> kCountFields[] = {
    {"nodes", &Result::node_count},
    {"gpu_nodes", &Result::gpu_node_count},
    {"checked_values", &Result::checked_value_count},
    {"vacuous_values", &Result::vacuous_value_count},
    {"unsampled_values", &Result::unsampled_value_count},
    {"checksummed_values", &Result::checksummed_value_count},
    {"faults_fired", &Result::fired_fault_count},
    {"faults_unfired", &Result::unfired_fault_count},
    {"compiled_nodes", &Result::compiled_node_count},
};

}  // namespace

std::string_view get_name(SkipReason reason) {
  switch (reason) {
    case SkipReason::none: break;
    case SkipReason::devices_absent: return "devices_absent";
    case SkipReason::unsupported: return "unsupported";
    case SkipReason::target_declined: return "target_declined";
    case SkipReason::no_values: return "no_values";
    case SkipReason::vacuous_bounds: return "vacuous_bounds";
  }
  return "none";
}

std::string_view get_name(SizeClass size_class) {
  switch (size_class) {
    case SizeClass::tiny: return "tiny";
    case SizeClass::small: return "small";
    case SizeClass::medium: return "medium";
    case SizeClass::large: break;
  }
  return "large";
}

SizeClass get_size_class(int64_t element_count) {
  if (element_count <= 1 << 6) return SizeClass::tiny;
  if (element_count <= 1 << 12) return SizeClass::small;
  return element_count <= 1 << 18 ? SizeClass::medium : SizeClass::large;
}

void Result::set_failure(Check failed_check, std::string failure_message) {
  const CheckDefinition definition = get_definition(failed_check);
  verdict = definition.verdict;
  check = failed_check;
  frames.assign(definition.frame.empty() ? 0 : 1, std::string(definition.frame));
  message = std::move(failure_message);
}

void Result::set_inconclusive(SkipReason reason, std::string explanation) {
  const bool has_run = reason == SkipReason::no_values || reason == SkipReason::vacuous_bounds;
  verdict = has_run ? Verdict::unchecked : Verdict::skipped;
  skip_reason = reason;
  message = std::move(explanation);
}

void Result::append_note(std::string_view note) {
  message.append(message.empty() ? "" : "; ").append(note);
}

void Result::record_checked_op(const CheckedOp& checked_op) {
  const auto position = std::ranges::lower_bound(checked_ops, checked_op);
  if (position == checked_ops.end() || *position != checked_op) {
    checked_ops.insert(position, checked_op);
  }
}

void Result::add_gpu_seconds(const std::string& gpu_name, double seconds) {
  const auto entry = std::ranges::find(gpu_seconds, gpu_name, &GpuSeconds::first);
  (entry == gpu_seconds.end() ? gpu_seconds.emplace_back(gpu_name, 0) : *entry).second += seconds;
}

void Result::record_kernel_use(const KernelUse& use) {
  for (KernelUse& existing : uses) {
    if (existing.kernel == use.kernel && existing.capability == use.capability &&
        existing.precision == use.precision && existing.family == use.family) {
      existing.error_ratio = std::max(existing.error_ratio, use.error_ratio);
      return;
    }
  }
  uses.push_back(use);
}

bool is_same_failure(const Signature& original, const Signature& candidate) {
  Signature expected = original;
  if (original.error_size >= ErrorSize::rounding) {
    expected.error_size = std::max(original.error_size, candidate.error_size);
  }
  return candidate == expected;
}

JsonObjectText to_json(const Result& result) {
  JsonObjectText object{{"verdict", get_name(result.verdict)},
                        {"outcome", result.outcome ? JsonText(get_name(*result.outcome)) : nullptr},
                        {"message", result.message}};
  for (const auto& [key, count] : kCountFields) object.add_member(key, result.*count);
  std::vector<JsonObjectText> dots;
  dots.reserve(result.dots.size());
  for (const DotUse& dot : result.dots) {
    dots.push_back({{"kernel", dot.kernel}, {"precision", get_name(dot.precision)}});
  }
  std::vector<JsonObjectText> uses;
  uses.reserve(result.uses.size());
  for (const KernelUse& use : result.uses) {
    uses.push_back({{"kernel", use.kernel},
                    {"capability", use.capability},
                    {"precision", get_name(use.precision)},
                    {"error_ratio", static_cast<float>(use.error_ratio)}});
    if (!use.family.empty()) uses.back().add_member("family", use.family);
  }
  object.add_member("dots", JsonText::make_array(dots))
      .add_member("plan_seconds", result.plan_seconds)
      .add_member("kernels", JsonText::make_array(result.kernels))
      .add_member("uses", JsonText::make_array(uses));
  for (const auto& [key, detail] : kOptionalStringFields) {
    if (!(result.*detail).empty()) object.add_member(key, result.*detail);
  }
  if (!result.frames.empty()) object.add_member("frames", JsonText::make_array(result.frames));
  add_enum_member(object, "check", result.check);
  add_enum_member(object, "error_size", result.error_size);
  add_enum_member(object, "skip_reason", result.skip_reason);
  if (const std::optional<WrongValue>& wrong = result.wrong_value) {
    object.add_member("wrong_value", JsonObjectText{{"element", wrong->element_index},
                                                    {"actual", format_number(wrong->actual)},
                                                    {"expected", format_number(wrong->expected)},
                                                    {"wrong_count", wrong->wrong_count}});
  }
  std::vector<JsonText> checked_ops;
  checked_ops.reserve(result.checked_ops.size());
  for (const CheckedOp& checked_op : result.checked_ops) {
    checked_ops.push_back(format_checked_op(checked_op));
  }
  object.add_member("checked_ops", JsonText::make_array(checked_ops));
  std::vector<JsonText> gpu_seconds;
  gpu_seconds.reserve(result.gpu_seconds.size());
  for (const auto& [gpu_name, seconds] : result.gpu_seconds) {
    gpu_seconds.push_back(JsonText::make_array({gpu_name, seconds}));
  }
  if (!gpu_seconds.empty()) object.add_member("gpu_seconds", JsonText::make_array(gpu_seconds));
  return object;
}

Result parse_result(std::string_view text) {
  Result result;
  read_document(text, "the result", [&](JsonObject& object) {
    result.verdict = object.require("verdict").get_enum(kLastVerdict);
    read_enum_member(object, "check", result.check, kLastCheck);
    read_enum_member(object, "error_size", result.error_size, reference::kLastErrorSize);
    read_enum_member(object, "skip_reason", result.skip_reason, kLastSkipReason);
    object.read("wrong_value", result.wrong_value, read_wrong_value);
    object.read("checked_ops", result.checked_ops,
                [](const JsonValue& ops) { return ops.get_list(read_checked_op); });
    object.read("gpu_seconds", result.gpu_seconds,
                [](const JsonValue& gpus) { return gpus.get_list(read_gpu_seconds); });
    object.read("outcome", result.outcome, read_outcome);
    object.read("message", result.message, &JsonValue::get_string);
    for (const auto& [key, count] : kCountFields)
      object.read(key, result.*count, &JsonValue::get_unsigned);
    object.read("dots", result.dots,
                [](const JsonValue& dots) { return dots.get_list(read_dot_use); });
    object.read("plan_seconds", result.plan_seconds, &JsonValue::get_number);
    for (const auto& [key, detail] : kOptionalStringFields)
      object.read(key, result.*detail, &JsonValue::get_string);
    object.read("kernels", result.kernels, &JsonValue::get_strings);
    object.read("uses", result.uses,
                [](const JsonValue& uses) { return uses.get_list(read_kernel_use); });
    object.read("frames", result.frames, &JsonValue::get_strings);
  });
  return result;
}

}  // namespace temper::fuzz
