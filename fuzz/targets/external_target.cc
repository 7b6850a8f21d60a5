#include "fuzz/targets/external_target.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "fuzz/check/graph_check.h"
#include "fuzz/check/vacuity.h"
#include "fuzz/targets/bug_report.h"
#include "fuzz/targets/content_hash.h"
#include "fuzz/targets/crash_log.h"
#include "fuzz/targets/response_check.h"
#include "fuzz/targets/supervisor.h"
#include "fuzz/targets/watchdog.h"
#include "runtime/base/environment.h"
#include "runtime/base/file.h"
#include "runtime/base/random.h"
#include "runtime/formats/strict_json.h"

namespace temper::fuzz {
namespace {

// Loading a compiler is slow, and must not count against the first case's timeout.
constexpr Seconds kMinStartupTimeout{60};

struct ShippedTarget {
  std::string_view library;
  std::string_view example_version;
};
constexpr ShippedTarget kShippedTargets[] = {
    {"ggml", "9222"}, {"onnxruntime", "1.32.0"}, {"torch", "2.16.0"}, {"triton", "3.9.0"}};

// Reads a file extension that cannot collide with a finding's other files or contain a path.
std::string read_extension(const JsonValue& value) {
  std::string extension = value.get_string();
  const auto is_letter = [](char letter) { return letter >= 'a' && letter <= 'z'; };
  if (extension.empty() || extension.size() > 8 || extension == "json" ||
      !std::ranges::all_of(extension, is_letter)) {
    value.throw_expected("the extension of a source file, such as \"c\"");
  }
  return extension;
}

// Derives `failure.frames` from the fatal line of `failure.log`, because external libraries abort
// through one function or print no stack trace. For an assertion it uses the condition text, which
// does not change when line numbers do.
void set_signature_from_stderr(Result& failure) {
  const std::string fatal_line = extract_fatal_line(failure.log);
  if (const std::string_view assertion = find_assertion(fatal_line); !assertion.empty()) {
    failure.frames = {std::string(assertion)};
    if (failure.message.find(assertion) == std::string::npos) failure.message += ": " + fatal_line;
  } else if (!fatal_line.empty() && failure.message.ends_with(fatal_line)) {
    const std::string first = fatal_line.substr(0, fatal_line.find(' '));
    const std::string source_location =
        first.ends_with(':') ? first.substr(first.rfind('/') + 1) + ' ' : "";
    failure.frames.push_back(source_location + normalize_message(fatal_line));
  }
}

// Propagated bounds widen with depth, so a case whose normal run `has_fused` nodes is also run with
// more of them exposed. So is a share of the others, since the outputs decide what gets fused.
bool needs_partial_run(const Case& test_case, const Request& request, bool has_fused) {
  constexpr double kProbability = 0.125;
  const auto is_added = [](const Step& step) { return step.is_in_partial_run && !step.is_output; };
  return request.has_unexposed_step(Run::partial) &&
         std::ranges::any_of(request.get_steps(), is_added) &&
         (has_fused ||
          Random(test_case.graphs.front().seed, "partial run").next_bool(kProbability));
}

bool is_only_compiled(const RunResponse& response) {
  return std::ranges::none_of(response.nodes,
                              [](const NodeOutput& output) { return output.bytes.has_value(); });
}

class ExternalTarget final : public Target {
 public:
  ExternalTarget(std::string name, std::vector<std::string> command, const ResourceLimits& limits,
                 std::string dump_directory)
      : name_(std::move(name)),
        supervisor_(std::move(command)),
        limits_(limits),
        dump_directory_(std::move(dump_directory)) {
    description_text_ = start_program({});
    code_files_ = find_code_files(supervisor_.list_process_ids());
    code_files_.insert(supervisor_.get_command().front());
    code_files_.insert(description_.files.begin(), description_.files.end());
  }

  TargetInfo get_info() override {
    const std::span arguments = std::span(supervisor_.get_command()).subspan(1);
    const std::string text = fmt::format("{}{}", description_text_, fmt::join(arguments, "\n"));
    return {description_.name, description_.version, compute_content_hash(text, code_files_),
            description_.supported.list_ops(), description_.supported.list_types()};
  }

  void set_restart_after_mismatch(bool should_restart) override {
    if (should_restart && !restarts_after_mismatch_) needs_restart_ = true;
    restarts_after_mismatch_ = should_restart;
  }

  void restrict_generator(GeneratorOptions& generator) override {
    description_.restrict_generator(generator);
  }
  Seconds get_reduction_budget() const override { return Seconds{30}; }

  Result run(const Case& test_case, const std::stop_token& stop) override {
    failed_exact_case_.reset();
    Result result = run_once(test_case, dump_directory_, stop);
    const auto run_exact_case = [&](const Case& exact_case) {
      Result exact_result = run_once(exact_case, "", stop);
      if (exact_result.is_finding()) failed_exact_case_ = exact_case;
      return exact_result;
    };
    require_checked_values(test_case, run_exact_case, result);
    return result;
  }

  FileContents export_failure(const Case& test_case, const Result& failure,
                              const std::stop_token& stop) override {
    std::optional<Reproducer> reproducer;
    std::string export_error;
    try {
      // Rerun the case to learn which of its runs fails, on which inputs, and at which value.
      run(test_case, stop);
      if (description_.can_export) reproducer = request_reproducer(test_case, stop);
    } catch (const Failure& export_failure_cause) {
      export_error = export_failure_cause.result.message + '\n' + export_failure_cause.result.log;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::cancelled) throw;
    }
    const Case& failed_case = get_failed_case(test_case);
    FileContents files =
        make_bug_report(description_, failed_case, make_request(failed_case), failure, reproducer);
    if (!export_error.empty()) files["export-failed.txt"] = export_error;
    return files;
  }

 private:
  // Starts the program and reads `description_`. Returns the text of the description.
  std::string start_program(const std::stop_token& stop) {
    const JsonObjectText request{{"task", "describe"}};
    try {
      const ResourceLimits limits{std::max(kMinStartupTimeout, limits_.timeout), 16 * kGiB};
      std::string text = supervisor_.send_request(request.get_text(), limits, stop);
      read_document(text, "its description", [&](JsonObject& object) {
        if (!object.find("died")) return;
        fail(ErrorCode::invalid_argument, "it ended before describing itself: {}",
             supervisor_.take_log());
      });
      description_ = parse_description(text);
      supervisor_.take_log();
      return text;
    } catch (const Failure& failure) {
      fail(ErrorCode::invalid_argument, "target '{}' did not describe itself: {}", name_,
           failure.what());
    } catch (const Error& error) {
      if (error.code() != ErrorCode::invalid_argument) throw;
      fail(error.code(), "target '{}': {}", name_, error.what());
    }
  }

  // Discards the state that earlier cases left in the program.
  void restart_program(const std::stop_token& stop) {
    if (description_.can_restart && supervisor_.is_running()) {
      try {
        const JsonObjectText request{{"task", "restart"}};
        if (supervisor_.send_request(request.get_text(), limits_, stop) == "{}\n") return;
      } catch (const Failure&) {
        return;  // The supervisor has stopped the program.
      }
    }
    supervisor_.stop_program();
  }

  // Sends `message` with the leaves of `request`, and returns `read(response)`. An Error from
  // `read` is a protocol violation by the target.
  template <class Read>
  auto send_request(const Request& request, JsonObjectText message, const std::stop_token& stop,
                    const Read& read) {
    if (std::exchange(needs_restart_, false)) restart_program(stop);
    if (!supervisor_.is_running()) start_program(stop);
    message.add_member("scratch", scratch_directory_.get_path());
    if (description_.uses_shared_memory) {
      request.write_leaves(tensor_file_);
      message.add_member("tensor_file", tensor_file_.get_path());
    }
    const std::string response = supervisor_.send_request(message.get_text(), limits_, stop);
    try {
      return read(response);
    } catch (const Error& error) {
      throw supervisor_.reject_response(error.what());
    }
  }

  RunResponse request_run(const Request& request, Run run, const std::stop_token& stop) {
    last_run_ = run;
    RunResponse reply = send_request(
        request, request.to_json("run", run), stop,
        [&](std::string_view text) { return parse_response(text, request, run, tensor_file_); });
    if (reply.wait_status) {
      throw_if_job_terminated(*reply.wait_status, stop);
      throw make_crash_failure(*reply.wait_status, supervisor_.take_log());
    }
    if (!reply.error) return reply;
    if (reply.error == ErrorCode::not_found)
      throw Failure(SkipReason::devices_absent, reply.message);
    if (reply.error == ErrorCode::unsupported)
      throw Failure(SkipReason::target_declined, reply.message);
    Failure failure(
        Check::unexpected_error, normalize_message(reply.message),
        fmt::format("expected ok, but got {}: {}", get_name(*reply.error), reply.message));
    failure.result.outcome = Outcome{reply.error};
    throw std::move(failure);
  }

  Request make_request(const Case& test_case) const {
    try {
      return {test_case, description_, limits_.memory_limit};
    } catch (const Error& error) {
      if (error.code() != ErrorCode::unsupported) throw;
      throw Failure(SkipReason::unsupported, error.what());
    }
  }

  Result run_once(const Case& test_case, const std::string& dump_directory,
                  const std::stop_token& stop) {
    Result result;
    value_check_.reset();
    try {
      check_on_target(test_case, dump_directory, result, stop);
    } catch (const ValueMismatch& wrong) {
      last_run_ = wrong.run;
      value_check_ = wrong.check;
      result = wrong.result;
    } catch (const Failure& failure) {
      result = failure.result;
    }
    result.node_count = test_case.get_node_count();
    result.log += supervisor_.take_log();
    if (result.verdict == Verdict::mismatch) {
      needs_restart_ |= restarts_after_mismatch_;
    } else if (result.is_finding() && result.verdict != Verdict::hang) {
      set_signature_from_stderr(result);
    }
    return result;
  }

  void check_on_target(const Case& test_case, const std::string& dump_directory, Result& result,
                       const std::stop_token& stop) {
    const Request request = make_request(test_case);
    ResponseChecker checker(request, description_, test_case.rig, result);
    const RunResponse normal_response = request_run(request, Run::normal, stop);
    if (!dump_directory.empty()) dump_run(dump_directory, request, normal_response);
    if (request.has_unexposed_step(Run::normal) && !is_only_compiled(normal_response)) {
      // The traced run is checked first, so that a defect of one op is attributed to that op.
      const RunResponse traced = request_run(request, Run::traced, stop);
      checker.check_complete_run(traced, Run::traced);
      const bool has_fused = checker.check_fused_run(normal_response, Run::normal, traced);
      if (needs_partial_run(test_case, request, has_fused)) {
        checker.check_fused_run(request_run(request, Run::partial, stop), Run::partial, traced);
      }
    } else {
      checker.check_complete_run(normal_response, Run::normal);
    }
    result.outcome = Outcome{};
    std::vector<std::string> notes;
    if (result.compiled_node_count > 0)
      notes.emplace_back("only compiled, so no value was checked");
    if (test_case.rig.kind != RigKind::cpu && !description_.supported.has(Feature::gpus)) {
      notes.push_back(description_.name + " has no GPU support, and ran the case on the CPU");
    }
    if (!normal_response.message.empty()) notes.push_back(normal_response.message);
    result.message = fmt::to_string(fmt::join(notes, "; "));
  }

  // These two require that `test_case` was the most recent case.
  const Case& get_failed_case(const Case& test_case) const {
    // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): no caller passes a temporary.
    return failed_exact_case_ ? *failed_exact_case_ : test_case;
  }

  Reproducer request_reproducer(const Case& test_case, const std::stop_token& stop) {
    const Request request = make_request(get_failed_case(test_case));
    JsonObjectText message = request.to_json("export", last_run_);
    if (value_check_) message.add_member("check", *value_check_);
    return send_request(request, std::move(message), stop, [](std::string_view text) {
      Reproducer reproducer;
      read_document(text, "the export", [&](JsonObject& object) {
        reproducer = {"reproduce." + read_extension(object.require("extension")),
                      object.require("text").get_string(), object.require("command").get_string()};
      });
      return reproducer;
    });
  }

  std::string name_;
  ScratchDirectory scratch_directory_;  // Declared first, so that it outlives the program.
  TensorFile tensor_file_;
  Supervisor supervisor_;
  ResourceLimits limits_;
  std::string dump_directory_;
  Description description_;
  std::string description_text_;
  std::set<std::string> code_files_;  // As of the first start.
  bool restarts_after_mismatch_ = true;
  bool needs_restart_ = false;  // Before the next request.
  // State of the most recent case.
  Run last_run_ = Run::normal;
  std::optional<JsonObjectText> value_check_;
  std::optional<Case> failed_exact_case_;  // Set if only the rerun on exact inputs failed.
};

std::string get_targets_directory() {
  return get_environment_variable("TEMPER_TARGETS",
                                  get_environment_variable("HOME") + "/.temper/targets");
}

}  // namespace

std::unique_ptr<Target> open_external_target(std::string name, std::vector<std::string> command,
                                             const ResourceLimits& limits,
                                             std::string dump_directory) {
  return std::make_unique<ExternalTarget>(std::move(name), std::move(command), limits,
                                          std::move(dump_directory));
}

std::string find_external_program(const std::string& name) {
  if (name.find('/') != std::string::npos) return name;
  const std::string directory = get_targets_directory();
  std::string program = fmt::format("{}/{}/run", directory, name);
  if (is_file(program)) return program;
  const size_t at_position = name.find('@');
  const std::string library = name.substr(0, at_position);
  const auto* const shipped = std::ranges::find(kShippedTargets, library, &ShippedTarget::library);
  if (shipped == std::end(kShippedTargets)) {
    fail(ErrorCode::not_found,
         "there is no target '{0}'; use temper, ggml, onnxruntime, torch, triton, or a program's "
         "path, such as ./{0}",
         name);
  }
  fail(ErrorCode::not_found,
       "{} is not set up in {}; run: adapters/install.py {} {} (in Temper's source, or in "
       "share/temper once installed)",
       name, directory, library,
       at_position == std::string::npos ? std::string(shipped->example_version)
                                        : name.substr(at_position + 1));
}

}  // namespace temper::fuzz
