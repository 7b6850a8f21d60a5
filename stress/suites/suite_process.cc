#include "stress/suites/suite_process.h"

#include <csignal>
#include <cstdio>
#include <optional>

#include "fuzz/case/case_file.h"
#include "fuzz/check/small_stack.h"
#include "fuzz/targets/crash_log.h"
#include "fuzz/targets/process.h"
#include "fuzz/targets/worker.h"
#include "runtime/formats/strict_json.h"

namespace temper::stress {
namespace {

// The longest suite takes minutes, even under a sanitizer.
constexpr Seconds kSuiteTimeout{2 * 3600};
constexpr Seconds kPollInterval{0.05};
// Leaves time for a sanitizer's leak check at exit.
constexpr Seconds kExitTimeout{60};

// The child writes JSON lines: a note, a failure with its optional case, and finally the check
// count.
struct SuiteChild {
  const Suite& suite;
  const fuzz::SuiteOptions& options;
  std::FILE* report_file;

  void write_report(const JsonObjectText& line) const {
    fmt::print(report_file, "{}\n", line.get_text());
    std::fflush(report_file);
  }

  void report_failure(const fuzz::Result& failure, const fuzz::Case* test_case) const {
    JsonObjectText line{{"failure", to_json(failure).get_text()}};
    if (test_case != nullptr) line.add_member("case", fuzz::format_case(*test_case));
    write_report(line);
  }

  void run() const {
    fuzz::install_fatal_signal_handlers();
    SuiteContext context(suite.name, options,
                         {[this](std::string_view line) { write_report({{"note", line}}); },
                          [this](const auto&... failure) { report_failure(failure...); }});
    try {
      suite.run(context);
    } catch (const std::exception& error) {
      report_failure(make_suite_failure(suite.name, fuzz::Verdict::wrong_error, "exception",
                                        fmt::format("it threw an exception: {}", error.what())),
                     nullptr);
    }
    write_report({{"checks", context.get_check_count()}});
  }
};

void dispatch_report(std::string_view line, const fuzz::SuiteListener& listener,
                     std::optional<uint64_t>& check_count) {
  std::optional<std::string> note;
  std::optional<fuzz::Result> failure;
  std::optional<fuzz::Case> test_case;
  read_document(line, "a suite's report", [&](JsonObject& report) {
    report.read("checks", check_count, &JsonValue::get_unsigned);
    report.read("note", note, &JsonValue::get_string);
    if (const auto text = report.find("failure")) failure = fuzz::parse_result(text->get_string());
    if (const auto text = report.find("case")) test_case = fuzz::parse_case(text->get_string());
  });
  if (note) listener.on_note(*note);
  if (failure) listener.on_failure(*failure, test_case ? &*test_case : nullptr);
}

fuzz::Result make_process_failure(const Suite& suite, fuzz::Verdict verdict,
                                  const std::string& description, std::string log) {
  fuzz::Result failure =
      make_suite_failure(suite.name, verdict, "process", "its process " + description);
  failure.log = std::move(log);
  if (verdict == fuzz::Verdict::hang) return failure;
  for (std::string& frame : fuzz::extract_top_frames(failure.log))
    failure.frames.push_back(std::move(frame));
  if (const std::string fatal_line = fuzz::extract_fatal_line(failure.log); !fatal_line.empty()) {
    failure.message += ": " + fatal_line;
  }
  return failure;
}

}  // namespace

void serve_suite(const Suite& suite, const fuzz::SuiteOptions& options) {
  const SuiteChild child{suite, options, fuzz::set_up_supervised_process()};
  fuzz::run_on_small_stack([&] { child.run(); });
  std::fclose(child.report_file);
}

uint64_t run_suite_in_subprocess(std::vector<std::string> command, const Suite& suite,
                                 const fuzz::SuiteOptions& options,
                                 const fuzz::SuiteListener& listener, const std::stop_token& stop) {
  command.insert(command.end(), {std::string(suite.name), "--seed", std::to_string(options.seed)});
  if (options.quick) command.emplace_back("--quick");
  fuzz::Process process(command);
  const auto report_process_failure = [&](fuzz::Verdict verdict, const std::string& description) {
    listener.on_failure(make_process_failure(suite, verdict, description,
                                             fuzz::symbolize(process.take_log(), command.front())),
                        nullptr);
  };

  std::optional<uint64_t> check_count;
  std::string buffer;
  size_t search_offset = 0;
  std::string_view no_input;
  for (const Stopwatch stopwatch; process.transfer_data(no_input, buffer, kPollInterval);) {
    for (size_t end = 0; (end = buffer.find('\n', search_offset)) != std::string::npos;
         search_offset = 0) {
      dispatch_report(std::string_view(buffer).substr(0, end), listener, check_count);
      buffer.erase(0, end + 1);
    }
    search_offset = buffer.size();
    if (stop.stop_requested()) fail(ErrorCode::cancelled, "the suite was interrupted");
    if (stopwatch.get_elapsed() > kSuiteTimeout) {
      process.send_signal(SIGQUIT);
      process.wait_or_kill(kExitTimeout);
      report_process_failure(fuzz::Verdict::hang,
                             fmt::format("did not end in {} s", kSuiteTimeout.count()));
      return 0;
    }
  }
  const int status = process.wait_or_kill(kExitTimeout);
  fuzz::throw_if_job_terminated(status, stop);
  if (status != 0 || !check_count)
    report_process_failure(fuzz::Verdict::crash, fuzz::describe_wait_status(status));
  return check_count.value_or(0);
}

}  // namespace temper::stress
