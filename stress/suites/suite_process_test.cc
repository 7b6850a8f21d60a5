#include "stress/suites/suite_process.h"

#include <gmock/gmock.h>

#include <thread>

#include "runtime/base/error_testing.h"

namespace temper::stress {
namespace {

using fuzz::Verdict;
using testing::ElementsAre;
using testing::HasSubstr;

struct ReportRecorder {
  fuzz::SuiteListener make_listener() {
    return {[this](std::string_view note) { notes.emplace_back(note); },
            [this](const fuzz::Result& failure, const fuzz::Case* test_case) {
              failures.push_back(failure);
              cases.push_back(test_case == nullptr ? "none" : test_case->about);
            }};
  }

  // Runs `script` in place of the program, with the suite's name as $0.
  uint64_t run_script(const std::string& script, const std::stop_token& stop = {}) {
    return run_suite_in_subprocess({"sh", "-c", script}, {"example", nullptr}, {true, 5},
                                   make_listener(), stop);
  }

  std::vector<std::string> notes;
  std::vector<fuzz::Result> failures;
  std::vector<std::string> cases;
};

TEST(SuiteContext, ReportsFailedCheckAndContinues) {
  ReportRecorder recorder;
  SuiteContext context("example", {}, recorder.make_listener());
  fuzz::Case test_case{.about = "dangling"};
  test_case.graphs[0].nodes = {fuzz::make_op_node("a", Op::silu, {"b"})};
  context.check_case(test_case);
  context.expect(true, "finite", "the sum is finite");
  context.expect(false, "small", "the sum is below 20");
  context.expect(false, "small", "the sum is below 30");
  EXPECT_EQ(context.get_check_count(), 4);
  ASSERT_THAT(recorder.cases, ElementsAre("dangling", "none", "none"));
  EXPECT_EQ(recorder.failures[0].verdict, Verdict::wrong_error);
  EXPECT_THAT(recorder.failures[1].message, HasSubstr("the sum is below 20"));
  EXPECT_EQ(recorder.failures[1].get_signature(), recorder.failures[2].get_signature());
}

TEST(SelectWork, RejectsUnknownSuiteAndFlagsWithoutEffect) {
  fuzz::Campaign campaign;
  EXPECT_THAT([&] { select_work({"sock"}, {}, {}, campaign); },
              FailsWith(ErrorCode::invalid_argument, "soak"));
  EXPECT_THAT([&] { select_work({"soak"}, {"dots"}, {}, campaign); },
              FailsWith(ErrorCode::invalid_argument, "only to the suite 'fuzz'"));
}

TEST(SuiteProcess, ForwardsNotesFailuresAndCheckCount) {
  ReportRecorder recorder;
  EXPECT_EQ(recorder.run_script(R"(echo "{\"note\": \"$0 $*\"}"
      echo '{"failure": "{\"verdict\": \"leak\"}", "case": "{\"format\": 1, \"about\": \"it\", \"nodes\": []}"}'
      echo '{"checks": 7}')"),
            7);
  EXPECT_THAT(recorder.notes, ElementsAre("example --seed 5 --quick"));
  ASSERT_THAT(recorder.cases, ElementsAre("it"));
  EXPECT_EQ(recorder.failures[0].verdict, Verdict::leak);
}

TEST(SuiteProcess, CrashOrEarlyExitIsAFailure) {
  ReportRecorder recorder;
  recorder.run_script("ulimit -c 0; echo 'Assertion `fits` failed' >&2; kill -ABRT $$");
  recorder.run_script("exit 0");
  recorder.run_script(R"(echo '{"checks": 7}'; exit 23)");
  ASSERT_EQ(recorder.failures.size(), 3);
  EXPECT_THAT(recorder.failures[0].message, HasSubstr("died of SIGABRT: Assertion `fits`"));
  EXPECT_THAT(recorder.failures[2].message, HasSubstr("status 23"));
}

TEST(SuiteProcess, SignalToTheProcessGroupIsNotACrash) {
  std::stop_source stop;
  ReportRecorder recorder;
  const std::jthread stop_thread([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    stop.request_stop();
  });
  EXPECT_THAT([&] { recorder.run_script("kill -TERM $$", stop.get_token()); },
              FailsWith(ErrorCode::cancelled, ""));
  EXPECT_THAT(recorder.failures, testing::IsEmpty());
}

}  // namespace
}  // namespace temper::stress
