#include "runtime/rig/rig_spec.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/base/suggestion.h"
#include "runtime/base/units.h"
#include "runtime/gpu/sim/device_model.h"

namespace temper {
namespace {

constexpr std::string_view kDigits = "0123456789";

std::string_view trim_spaces(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  return text.substr(0, text.find_last_not_of(' ') + 1);
}

std::optional<int> parse_number(std::string_view text) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() || number < 0) return std::nullopt;
  return number;
}

GpuGroup parse_group(RigKind kind, std::string_view text) {
  GpuGroup group;
  if (const size_t at_sign_index = text.find('@'); at_sign_index != std::string_view::npos) {
    group.memory = parse_bytes(trim_spaces(text.substr(at_sign_index + 1)));
    text = text.substr(0, at_sign_index);
  }
  text = trim_spaces(text);
  if (const size_t end = text.find_first_not_of(kDigits);
      end > 0 && end < text.size() && text[end] == 'x') {
    const std::optional<int> count = parse_number(text.substr(0, end));
    if (!count || *count == 0) {
      fail(ErrorCode::invalid_argument, "a rig has 1 to {} GPUs, not {}", RigSpec::kMaxGpuCount,
           text.substr(0, end));
    }
    group.count = *count;
    text.remove_prefix(end + 1);
  }
  for (const unsigned char character : text)
    group.device += static_cast<char>(std::tolower(character));
  if (kind == RigKind::cuda) {
    parse_cuda_gpu(group.device);
  } else if (!gpu::sim::find_device_model(group.device)) {
    fail(ErrorCode::invalid_argument, "'{}'{} is neither a capability, such as 8.6, nor one of {}",
         text, format_suggestion(group.device, get_known_gpu_names()),
         fmt::join(get_known_gpu_names(), ", "));
  }
  return group;
}

std::vector<GpuGroup> parse_list(RigKind kind, std::string_view list) {
  std::vector<GpuGroup> groups;
  size_t gpu_count = 0;
  for (size_t start = 0; start <= list.size();) {
    const size_t end = std::min(list.find(',', start), list.size());
    gpu_count += groups.emplace_back(parse_group(kind, list.substr(start, end - start))).count;
    if (gpu_count > RigSpec::kMaxGpuCount)
      fail(ErrorCode::invalid_argument, "a rig has at most {} GPUs", RigSpec::kMaxGpuCount);
    start = end + 1;
  }
  return groups;
}

// Formats `bytes` without rounding, unlike `format_bytes`.
std::string format_exact_bytes(uint64_t bytes) {
  if (bytes > 0 && bytes % kGiB == 0) return fmt::format("{}GiB", bytes / kGiB);
  if (bytes > 0 && bytes % kMiB == 0) return fmt::format("{}MiB", bytes / kMiB);
  if (bytes > 0 && bytes % kKiB == 0) return fmt::format("{}KiB", bytes / kKiB);
  return std::to_string(bytes);
}

}  // namespace

size_t RigSpec::get_gpu_count() const {
  size_t count = 0;
  for (const GpuGroup& group : gpu_groups) count += group.count;
  return count;
}

CudaGpuSpec parse_cuda_gpu(std::string_view device) {
  const size_t slash = device.find('/');
  const std::optional<int> ordinal = parse_number(device.substr(0, slash));
  CudaGpuSpec gpu_spec{ordinal.value_or(0)};
  if (slash != std::string_view::npos)
    gpu_spec.capability_limit = gpu::parse_capability(device.substr(slash + 1));
  if (!ordinal || (slash != std::string_view::npos && !gpu_spec.capability_limit)) {
    fail(ErrorCode::invalid_argument,
         "'{}' is not a GPU ordinal, such as 0, or an ordinal with a capability limit, such as "
         "0/7.5",
         device);
  }
  return gpu_spec;
}

RigSpec parse_rig(std::string_view text) {
  text = trim_spaces(text);
  if (text == "auto") return {RigKind::automatic};
  if (text == "cpu") return {RigKind::cpu};
  if (text == "cuda") return {RigKind::cuda};
  if (!text.starts_with("sim:") && !text.starts_with("cuda:")) {
    fail(ErrorCode::invalid_argument,
         "'{}' is not a rig; use auto, cpu, cuda, or a list such as cuda:0,1 or sim:8x6.1@11GiB",
         text);
  }
  const RigKind kind = text.starts_with("sim:") ? RigKind::simulated : RigKind::cuda;
  try {
    return {kind, parse_list(kind, text.substr(text.find(':') + 1))};
  } catch (const Error& error) {
    fail(error.code(), "rig '{:.200}': {}", text, error.what());
  }
}

std::string to_string(const RigSpec& spec) {
  if (spec.kind == RigKind::automatic) return "auto";
  if (spec.kind == RigKind::cpu || (spec.kind == RigKind::simulated && spec.get_gpu_count() == 0))
    return "cpu";
  std::string text = spec.kind == RigKind::cuda ? "cuda" : "sim";
  char separator = ':';
  for (const GpuGroup& group : spec.gpu_groups) {
    if (group.count == 0) continue;
    text += std::exchange(separator, ',');
    if (group.count > 1) text += fmt::format("{}x", group.count);
    text += group.device;
    if (group.memory) text += '@' + format_exact_bytes(*group.memory);
  }
  return text;
}

std::vector<std::string_view> get_known_gpu_names() { return gpu::sim::get_known_model_names(); }

}  // namespace temper
