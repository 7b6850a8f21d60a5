#include "fuzz/targets/bug_report.h"

#include <fmt/format.h>
#include <sys/utsname.h>

#include <algorithm>

#include "fuzz/case/case_file.h"
#include "runtime/base/units.h"

namespace temper::fuzz {
namespace {

// Issue trackers accept about 64 KiB, and a report has up to four excerpts.
constexpr size_t kMaxExcerptBytes = 12 * kKiB;
constexpr int64_t kMaxListedValueCount = 64;
constexpr const char* kInputFileName = "inputs.bin";

std::string format_code_block(std::string_view text, std::string_view language = "") {
  std::string fence = "```";
  for (size_t position = text.find(fence); position != std::string_view::npos;
       position = text.find(fence, position)) {
    fence += '`';
  }
  return fmt::format("{0}{1}\n{2}{3}{0}\n", fence, language, text,
                     text.ends_with('\n') ? "" : "\n");
}

// Returns the complete lines of `text` that fit in `kMaxExcerptBytes`.
std::string truncate_excerpt(std::string_view text) {
  if (text.size() <= kMaxExcerptBytes) return std::string(text);
  return std::string(text.substr(0, text.rfind('\n', kMaxExcerptBytes) + 1)) + "[truncated]";
}

std::string_view get_headline(const Result& failure) {
  switch (failure.verdict) {
    case Verdict::crash: return "A crash";
    case Verdict::hang: return "A hang";
    case Verdict::wrong_error: return "An error";
    default: return "A wrong result";
  }
}

std::string format_reproduction_section(const Reproducer& reproducer) {
  const auto& [name, text, command] = reproducer;
  const bool is_short = text.size() <= kMaxExcerptBytes;
  return fmt::format(
      "\n## To reproduce\n\n`{}` is {}. It needs only the library, and its exit status is 0 once "
      "the "
      "bug is fixed.\n\n{}{}",
      name, is_short ? "below" : "attached", format_code_block(command, "sh"),
      is_short ? '\n' + format_code_block(text, name.substr(name.rfind('.') + 1)) : "");
}

std::string format_input_section(const Request& request) {
  std::string list;
  for (const Step& step : request.get_steps()) {
    if (!step.is_leaf() || list.size() > kMaxExcerptBytes) continue;
    list += fmt::format("{}: {} at offset {}", request.describe_step(step),
                        to_string(step.value.type), step.offset);
    if (step.value.type.get_element_count() <= kMaxListedValueCount)
      list += fmt::format(": [{:.10g}]", fmt::join(reference::decode(step.value), ", "));
    list += '\n';
  }
  return fmt::format(
      "\n## Inputs\n\nThe attached `{}` has all of them, row-major and little-endian, each at the "
      "next multiple of 64 bytes.\n\n{}",
      kInputFileName, format_code_block(truncate_excerpt(list)));
}

std::string concatenate_leaves(const Request& request) {
  std::string bytes;
  for (const Step& step : request.get_steps()) {
    if (step.value.bytes.empty()) continue;
    bytes.resize(step.offset);
    bytes.append(reinterpret_cast<const char*>(step.value.bytes.data()), step.value.bytes.size());
  }
  return bytes;
}

}  // namespace

FileContents make_bug_report(const Description& target, const Case& test_case,
                             const Request& request, const Result& failure,
                             const std::optional<Reproducer>& reproducer) {
  utsname system{};
  uname(&system);
  std::string report =
      fmt::format("# {} on a valid graph\n\n{}\n## Versions\n\n{}", get_headline(failure),
                  format_code_block(failure.message),
                  format_code_block(fmt::format(
                      "{} {}\n{} {} on {}\nRequested devices: {}", target.name, target.version,
                      system.sysname, system.release, system.machine, to_string(test_case.rig))));
  if (reproducer) report += format_reproduction_section(*reproducer);
  if (!failure.log.empty())
    report += "\n## Output\n\n" + format_code_block(truncate_excerpt(failure.log));
  report += format_input_section(request) +
            "\n## The graph\n\nAs a case of Temper, the harness that found it. Shapes follow "
            "NumPy.\n\n" +
            format_code_block(truncate_excerpt(format_case(test_case)), "json");
  FileContents files = {{"bug-report.md", report}};
  files[kInputFileName] = concatenate_leaves(request);
  if (reproducer) files[reproducer->name] = reproducer->text;
  return files;
}

}  // namespace temper::fuzz
