#include "fuzz/targets/crash_log.h"

#include <algorithm>
#include <charconv>
#include <optional>

#include "fuzz/targets/process.h"
#include "runtime/base/error.h"
#include "runtime/base/lines.h"

namespace temper::fuzz {
namespace {

constexpr size_t kTopFrameCount = 3;
constexpr size_t npos = std::string_view::npos;

std::string_view strip_indent(std::string_view line) {
  return line.substr(std::min(line.find_first_not_of(" \t"), line.size()));
}

bool is_frame(std::string_view line) {
  return (line.starts_with('#') && line.find(" 0x") != npos) ||
         (line.ends_with(']') && line.find("[0x") != npos);
}

std::optional<uint64_t> parse_frame_offset(std::string_view program, std::string_view line) {
  constexpr std::string_view kOffsetMarker = "(+0x";
  if (!line.starts_with(program) || !line.substr(program.size()).starts_with(kOffsetMarker))
    return {};
  uint64_t offset = 0;
  std::from_chars(line.data() + program.size() + kOffsetMarker.size(), line.data() + line.size(),
                  offset, 16);
  return offset;
}

std::string capture_output(const std::vector<std::string>& command) {
  std::string output;
  try {
    Process process(command);
    std::string_view no_input;
    for (const Stopwatch stopwatch; stopwatch.get_elapsed() < Seconds{20};) {
      if (!process.transfer_data(no_input, output, Seconds{1})) break;
    }
  } catch (const Error&) {
    return "";
  }
  return output;
}

// "void temper::(anonymous namespace)::f<int>(int) const file.cc:12" gives "temper::f".
std::string strip_signature(std::string_view function) {
  constexpr std::string_view kAnonymous = "(anonymous namespace)::";
  std::string name;
  int depth = 0;
  for (; !function.empty(); function.remove_prefix(1)) {
    if (function.starts_with(kAnonymous)) function.remove_prefix(kAnonymous.size());
    if (function.empty()) break;
    const char character = function.front();
    if (depth == 0 &&
        (character == '(' || function.starts_with(" /") || function.starts_with(" (")))
      break;
    if (depth == 0 && character != '<') name += character;
    if (depth == 0 && character == ' ') name.clear();
    depth += character == '<' ? 1 : character == '>' && depth > 0 ? -1 : 0;
  }
  return name;
}

}  // namespace

std::string symbolize(std::string_view log, const std::string& program) {
  const std::vector<std::string_view> lines = split_lines(log);
  std::vector<std::string> command = {"addr2line", "--functions", "--demangle", "--exe", program};
  const size_t option_count = command.size();
  for (const std::string_view line : lines) {
    // A return address may lie just after the end of the calling function.
    if (const auto offset = parse_frame_offset(program, line))
      command.push_back(fmt::format("{:#x}", *offset - 1));
  }
  const size_t frame_count = command.size() - option_count;
  const std::string output = frame_count == 0 ? "" : capture_output(command);
  const std::vector<std::string_view> output_lines = split_lines(output);  // Function, then file.
  if (frame_count == 0 || output_lines.size() != 2 * frame_count) return std::string(log);

  std::string symbolized;
  size_t frame = 0;
  for (const std::string_view line : lines) {
    const std::optional<uint64_t> offset = parse_frame_offset(program, line);
    symbolized +=
        offset ? fmt::format("#{} {:#x} in {}", frame, *offset, output_lines[2 * frame]) : line;
    symbolized += '\n';
    frame += offset ? 1 : 0;
  }
  return symbolized;
}

std::vector<std::string> extract_top_frames(std::string_view log) {
  constexpr std::string_view kIgnoredPrefixes[] = {"std::", "_", "?",
                                                   "temper::fuzz::report_signal"};
  std::vector<std::string> frames;
  for (const std::string_view indented : split_lines(log)) {
    const std::string_view line = strip_indent(indented);
    if (frames.size() == kTopFrameCount || (!frames.empty() && !is_frame(line))) break;
    const size_t in = line.find(" in ");
    if (!is_frame(line) || in == npos) continue;
    std::string name = strip_signature(line.substr(in + 4));
    const auto has_prefix = [&](std::string_view prefix) { return name.starts_with(prefix); };
    if (!name.empty() && std::ranges::none_of(kIgnoredPrefixes, has_prefix))
      frames.push_back(std::move(name));
  }
  return frames;
}

std::string extract_fatal_line(std::string_view log) {
  constexpr std::string_view kFatalMarkers[] = {"Sanitizer:", "runtime error:", "Assertion",
                                                "ASSERT"};
  std::string_view last;
  for (const std::string_view indented : split_lines(log)) {
    const std::string_view line = strip_indent(indented);
    const auto contains = [&](std::string_view marker) { return line.find(marker) != npos; };
    if (std::ranges::any_of(kFatalMarkers, contains) && !contains("DEADLYSIGNAL"))
      return std::string(line);
    if (!line.empty() && !is_frame(line)) last = line;
  }
  return std::string(last);
}

std::string_view find_assertion(std::string_view line) {
  const size_t marker = std::min(line.find("Assertion"), line.find("ASSERT"));
  return marker == npos ? "" : line.substr(line.rfind(' ', marker) + 1);
}

}  // namespace temper::fuzz
