#include "fuzz/triage/log_devices.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "fuzz/triage/gpu_names.h"
#include "fuzz/triage/regex.h"
#include "runtime/base/error.h"
#include "runtime/base/letter_case.h"
#include "runtime/base/units.h"
#include "runtime/gpu/sim/device_model.h"

namespace temper::fuzz {
namespace {

constexpr size_t kNotFound = std::string_view::npos;
// Maximum length of a log line that describes a GPU.
constexpr size_t kMaxRecordLength = 1024;
constexpr size_t kMaxEntryCount = 2 * RigSpec::kMaxGpuCount;

// Returns the part of `text` after `marker`, up to the character `end`.
std::string_view extract_between(std::string_view text, std::string_view marker, char end) {
  const size_t start = text.find(marker);
  if (start == kNotFound) return {};
  text.remove_prefix(start + marker.size());
  return text.substr(0, text.find(end));
}

// Logs round a GPU's memory size, and a pasted log may be truncated anywhere.
std::optional<uint64_t> parse_memory_size(std::string_view text) {
  try {
    const uint64_t bytes = parse_bytes(text);
    return bytes < kGiB ? std::nullopt : std::optional(bytes / kMiB * kMiB);
  } catch (const Error&) {
    return std::nullopt;
  }
}

struct DeviceListFormat {
  std::string_view id_marker;
  char id_end;
  std::string_view capability_marker;
};
constexpr DeviceListFormat kOllamaFormat{"id=", '=', "compute="};
constexpr DeviceListFormat kGgmlFormat{"Device", ':', "computecapability"};

// Returns the last device id in `text`, ignoring Ollama's filter_id and pci_id.
std::string_view find_last_id(std::string_view text, const DeviceListFormat& format) {
  size_t position = text.rfind(format.id_marker);
  while (position != kNotFound && position > 0 && text[position - 1] == '_')
    position = text.rfind(format.id_marker, position - 1);
  return position == kNotFound
             ? ""
             : extract_between(text.substr(position), format.id_marker, format.id_end);
}

std::vector<GpuGroup> merge_equal_gpus(const std::map<std::string_view, GpuGroup>& by_id) {
  std::vector<GpuGroup> groups;
  for (const auto& [id, gpu_entry] : by_id) {
    const bool is_same = !groups.empty() && groups.back().device == gpu_entry.device &&
                         groups.back().memory == gpu_entry.memory;
    if (is_same) {
      ++groups.back().count;
    } else {
      groups.push_back(gpu_entry);
    }
  }
  return groups;
}

// A log lists its GPUs at every start, so they are deduplicated by id.
std::vector<GpuGroup> parse_device_list(std::string_view log, const DeviceListFormat& format) {
  std::map<std::string_view, GpuGroup> by_id;
  for (size_t position = 0; (position = log.find(format.capability_marker)) != kNotFound;) {
    const std::string_view id = find_last_id(
        log.substr(0, position).substr(position - std::min(position, kMaxRecordLength)), format);
    log.remove_prefix(position + format.capability_marker.size());
    std::string_view record = log.substr(0, kMaxRecordLength);
    record = record.substr(0, std::min(record.find("msg="), record.find(format.capability_marker)));
    // The next line may start with a digit, so the minor number has only one.
    const auto capability = gpu::parse_capability(record.substr(0, record.find('.') + 2));
    if (!capability || by_id.size() == RigSpec::kMaxGpuCount) continue;
    by_id[id] = {1, to_string(*capability),
                 parse_memory_size(extract_between(record, "total=\"", '"'))};
  }
  return merge_equal_gpus(by_id);
}

// Parses the numbered GPUs of nvidia-smi, PyTorch's collect_env, llama.cpp and ggml's Vulkan
// backend.
std::vector<GpuGroup> parse_numbered_names(std::string_view lines) {
  const Regex entry(R"((?| GPU \x20? (\d{1,4} (?:,\d{1,4}){0,63}) : | ^ \| \x20+ (\d{1,4}) \x20{2,}
    | CUDA (\d{1,4}) (?: \x20+ \( | \x20* : ) | ggml_vulkan: \x20 (\d{1,4}) \x20 = | Device \x20 (\d{1,4}) :
    | cuda: (\d{1,4}) \x20 ) (?= ([^\r\n]{1,48}) ))");
  const Regex number(R"(\d+)");
  std::map<std::string_view, GpuGroup> by_id;
  for (const RegexMatch& match : entry.find_all(lines, kMaxEntryCount)) {
    const std::optional<NamedGpu> named_gpu = find_gpu_name(match.groups[2]);
    if (!named_gpu) continue;
    for (const RegexMatch& id : number.find_all(match.groups[1], kMaxEntryCount)) {
      if (by_id.size() < RigSpec::kMaxGpuCount) by_id[id.groups[0]] = {1, named_gpu->device};
    }
  }
  return merge_equal_gpus(by_id);
}

uint32_t parse_count(std::string_view text) {
  const std::string word = to_lower_case(text);
  if (word == "dual" || word == "two") return 2;
  if (word == "triple" || word == "three") return 3;
  if (word == "quad" || word == "four") return 4;
  return word == "eight" ? 8 : static_cast<uint32_t>(std::stoul(word));
}

// Returns the count beside the name of a GPU in `text`, as in "8x A100" or "RTX 3090 * 2".
uint32_t find_gpu_count(std::string_view text, const NamedGpu& named_gpu) {
  constexpr size_t kContextLength = 32;
  const size_t start = named_gpu.start - std::min(named_gpu.start, kContextLength);
  auto count = Regex(R"((?i) (?<![\w.:=\#-]) (?<!gpu\x20|device\x20)
                        ([1-9]\d? | dual | two | triple | three | quad | four | eight)
                        (?: \x20? (?: [x*] | \xc3\x97 ) \x20? | \x20 )
                        (?: (?: nvidia | geforce | tesla | quadro ) \x20? ){0,2} \z)")
                   .find_first(text.substr(start, named_gpu.start - start));
  if (!count) {
    count = Regex(R"((?i) \A [\w-]{0,12}? (?: \x20? \d+GB? )? \x20?
                     (?: (?<![a-z])x | \* | \xc3\x97 ) \x20? ([1-9]\d?) (?!\w | \.\d))")
                .find_first(text.substr(named_gpu.end, kContextLength));
  }
  return count ? parse_count(count->groups[1]) : 1;
}

// Finds the first GPU that prose names, and those that "+" joins to it. A title often omits the
// count, so the largest of any mention applies.
std::vector<GpuGroup> find_mentioned_gpus(std::string_view text) {
  constexpr size_t kMaxMentionCount = 32;
  const Regex joiner(R"(\A [^\r\n+.]{0,16} \+ [^\r\n+.]{0,24} \z)");
  std::vector<GpuGroup> groups;
  bool follows_listed_gpu = false;
  for (size_t mention = 0; mention < kMaxMentionCount; ++mention) {
    const std::optional<NamedGpu> named_gpu = find_gpu_name(text);
    if (!named_gpu) break;
    const uint32_t count = find_gpu_count(text, *named_gpu);
    const auto group = std::ranges::find(groups, named_gpu->device, &GpuGroup::device);
    if (group != groups.end()) {
      group->count = std::max(group->count, count);
      follows_listed_gpu = true;
    } else {
      follows_listed_gpu = groups.empty() || (follows_listed_gpu &&
                                              joiner.find_first(text.substr(0, named_gpu->start)));
      if (follows_listed_gpu) groups.push_back({count, named_gpu->device});
    }
    text.remove_prefix(named_gpu->end);
  }
  return groups;
}

// Finds a capability, such as "sm_120". The compiler's target precedes lists of architectures.
std::vector<GpuGroup> find_mentioned_capability(std::string_view compact_log) {
  for (
      const std::string_view pattern :
      {R"((?i) (?| (?: gpu-name=?sm_ | capability[=:]? (?:sm_|detected:)? | \bcc= | "cuda: | arch= )
                   (1[0-3] | [3-9]) \.? (\d) | major=(\d\d?),minor=(\d)
                 | capability [=:]? \( (\d\d?) , (\d) \) ))",
       R"((?i) (?: sm_ | (?-i:SM) | \bsm ) (1[0-3] | [3-9]) (\d))"}) {
    if (const std::optional<RegexMatch> match = Regex(pattern).find_first(compact_log)) {
      return {{1, fmt::format("{}.{}", match->groups[1], match->groups[2])}};
    }
  }
  return {};
}

// Returns the oldest capability that has the shared memory limit which an error reports.
std::vector<GpuGroup> infer_from_shared_memory(std::string_view compact_log) {
  const auto limit = Regex(R"(Hardwarelimit[a-z]*:(\d{5,6}))").find_first(compact_log);
  for (const char* const device : {"6.1", "7.0", "7.5", "8.0", "8.6", "9.0"}) {
    const int bytes = gpu::sim::find_device_model(device)->get_max_shared_bytes();
    if (limit && limit->groups[1] == std::to_string(bytes)) return {{1, device}};
  }
  return {};
}

std::optional<uint64_t> find_total_memory(std::string_view compact_log) {
  const auto match =
      Regex(R"((?| totalcapaci?tyof([\d.]{1,8}[GM]iB) | ;([\d.]{1,8}[GM]iB)totalcapacity ))")
          .find_first(compact_log);
  return match ? parse_memory_size(match->groups[1]) : std::nullopt;
}

size_t count_gpus(const std::vector<GpuGroup>& groups) {
  return RigSpec{RigKind::simulated, groups}.get_gpu_count();
}

}  // namespace

LogDevices parse_log_devices(const LogText& log) {
  std::vector<GpuGroup> gpus;
  for (std::vector<GpuGroup> list :
       {parse_device_list(log.compact, kOllamaFormat), parse_device_list(log.compact, kGgmlFormat),
        parse_numbered_names(log.lines)}) {
    if (count_gpus(list) > count_gpus(gpus)) gpus = std::move(list);
  }
  if (gpus.empty()) gpus = find_mentioned_gpus(log.lines);
  if (gpus.empty()) gpus = find_mentioned_gpus(log.compact);
  if (gpus.empty()) gpus = find_mentioned_capability(log.compact);
  const bool is_named = !gpus.empty();
  if (!is_named) gpus = infer_from_shared_memory(log.compact);
  if (gpus.size() == 1 && !gpus[0].memory) gpus[0].memory = find_total_memory(log.compact);
  return {.rig = {gpus.empty() ? RigKind::cpu : RigKind::simulated, gpus},
          .is_inferred = !is_named && !gpus.empty(),
          .other_gpu = find_other_vendor_gpu(log.lines)};
}

}  // namespace temper::fuzz
