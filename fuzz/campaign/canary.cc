#include "fuzz/campaign/canary.h"

#include <cstdlib>

#include "fuzz/campaign/archive.h"
#include "fuzz/targets/worker.h"
#include "reference/check_output.h"
#include "runtime/base/file.h"

namespace temper::fuzz {
namespace {

void require_reported(bool is_reported, std::string_view failure, std::string_view detail = "") {
  if (is_reported) return;
  fail(ErrorCode::internal,
       "the canary's {} went unreported{}{}, so a campaign would prove nothing", failure,
       detail.empty() ? "" : ": ", detail);
}

void check_wrong_value() {
  const TensorType type{ElementType::f32, {1}};
  const reference::Tensor one = reference::encode(type, std::array{1.0});
  const reference::Tensor next_after_two = reference::encode(type, std::array{2 + 0x1p-22});
  const reference::TensorRef inputs[] = {one, one};
  require_reported(!reference::check_output(Op::add, {}, inputs, {}, next_after_two).passed(),
                   "wrong value");
}

void check_process_failure(const char* script, Seconds timeout, Verdict expected,
                           const std::stop_token& stop) {
  const Result result =
      open_program_target({"/bin/sh", "-c", script}, {timeout, kGiB})->run({}, stop);
  require_reported(result.verdict == expected, get_name(expected), result.message);
}

Case make_failing_case() {
  Case test_case{.about = "A canary: a valid graph that expects to be rejected"};
  test_case.graphs[0].nodes = {make_leaf_node("x", Op::input, {ElementType::f32, {4}}),
                               make_op_node("sum", Op::add, {"x", "x"})};
  test_case.graphs[0].expect = {{ErrorCode::invalid_graph}};
  return test_case;
}

void check_failing_case(const Campaign& campaign, const std::string& directory, Target& target,
                        const std::stop_token& stop) {
  const Case test_case = make_failing_case();
  const Result result = target.run(test_case, stop);
  require_reported(result.is_finding(), "failing case",
                   fmt::format("its verdict is {}", get_name(result.verdict)));

  Finding finding = make_unreduced_finding(campaign, test_case, result, Seconds{0});
  finding.reduced = reduce_case(target, test_case, result, Seconds{1}, stop);
  finding.path = fmt::format("{}/{}", directory, kCaseFile);
  write_finding_directory(directory, format_finding_files(finding));

  const Archive archive = read_archive({&directory, 1});
  require_reported(archive.findings.size() == 1, "finding", "its directory cannot be read back");
  const Finding stored = load_cases(archive.findings.begin()->second.finding);
  require_reported(target.run(stored.reduced.test_case, stop).is_finding(), "finding",
                   "its case does not replay");
}

}  // namespace

void run_canary(const Campaign& campaign, Target& target, const std::stop_token& stop) {
  check_wrong_value();
  check_process_failure("ulimit -c 0; kill -SEGV $$", Seconds{60}, Verdict::crash, stop);
  check_process_failure("ulimit -c 0; read -r one; read -r another", Seconds{0.02}, Verdict::hang,
                        stop);

  // The directory is hidden, so that reports ignore it if a kill leaves it behind.
  std::string directory = campaign.output_directory + "/.canary-XXXXXX";
  // An external target is never sent a case that expects an error.
  const std::unique_ptr<Target> own_target =
      campaign.target == kOwnTarget ? nullptr : find_target(kOwnTarget, campaign.limits)();
  if (mkdtemp(directory.data()) == nullptr) throw_file_error("create", directory);
  try {
    check_failing_case(campaign, directory, own_target ? *own_target : target, stop);
  } catch (const Error&) {
    remove_recursively(directory);
    throw;
  }
  remove_recursively(directory);
}

}  // namespace temper::fuzz
