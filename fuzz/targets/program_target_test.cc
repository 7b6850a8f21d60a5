#include <gmock/gmock.h>

#include <csignal>

#include "fuzz/targets/crash_log.h"
#include "fuzz/targets/target.h"
#include "runtime/base/error_testing.h"

namespace temper::fuzz {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// Responds with its process id, unless the case's text selects a failure mode.
constexpr const char* kScript = R"(
  while read -r line; do
    case $line in
      *abort*) echo 'a.c:7: Assertion `fits` failed.' >&2; kill -ABRT $$ ;;
      *exit*) exit 3 ;;
      *sleep*) sleep 100 ;;
      *garbage*) echo hello ;;
      *flood*) cat /dev/zero >&2 ;;
      *) echo "{\"verdict\": \"pass\", \"outcome\": \"ok\", \"message\": \"$$\"}" ;;
    esac
  done)";

std::unique_ptr<Target> open_script(Seconds timeout = Seconds{60}) {
  return open_program_target({"sh", "-c", kScript}, {timeout, 32 * kMiB});
}

Result run_case(Target& target, const std::string& about = "") {
  return target.run({.about = about}, {});
}

bool is_alive(const Result& result) { return kill(std::stoi(result.message), 0) == 0; }

TEST(ProgramTarget, OneProcessServesManyCasesAndEndsWithTheTarget) {
  auto target = open_script();
  const Result first = run_case(*target);
  EXPECT_EQ(run_case(*target, std::string(300'000, 'x')).message, first.message);
  EXPECT_TRUE(is_alive(first));
  target.reset();
  EXPECT_FALSE(is_alive(first));
}

TEST(ProgramTarget, EveryCrashYieldsAResultAndTheNextCaseRuns) {
  const auto target = open_script();
  const std::pair<const char*, const char*> crashes[] = {
      {"abort", "died of SIGABRT: a.c:7: Assertion `fits` failed."},
      {"exit", "exited with status 3"},
      {"garbage", "sent an invalid response"},
      {"flood", "exceeded the memory limit of 32.00 MiB"}};
  for (const auto& [about, message] : crashes) {
    const Result result = run_case(*target, about);
    EXPECT_EQ(result.verdict, Verdict::crash);
    EXPECT_THAT(result.message, HasSubstr(message));
    EXPECT_LT(result.log.size(), 40 * kKiB);
    EXPECT_EQ(run_case(*target).verdict, Verdict::pass);
  }
}

TEST(ProgramTarget, ATimeoutIsAHang) {
  EXPECT_EQ(run_case(*open_script(Seconds{0.05}), "sleep").verdict, Verdict::hang);
}

TEST(ProgramTarget, CancellationKillsTheProcess) {
  const auto target = open_script();
  const Result first = run_case(*target);
  const std::stop_source stop;
  std::stop_source(stop).request_stop();
  EXPECT_THAT([&] { target->run({.about = "sleep"}, stop.get_token()); },
              FailsWith(ErrorCode::cancelled, "interrupted"));
  EXPECT_FALSE(is_alive(first));
}

TEST(ProgramTarget, AMissingProgramIsAnError) {
  EXPECT_THAT([] { run_case(*open_program_target({"/no/such/program"}, {Seconds{1}, kGiB})); },
              FailsWith(ErrorCode::not_found, "/no/such/program"));
}

TEST(CrashLog, ReadsASanitizersReport) {
  constexpr std::string_view kLog = R"(AddressSanitizer:DEADLYSIGNAL
==7==ERROR: AddressSanitizer: SEGV on unknown address
    #0 0x10 in __asan_memcpy (/bin/temper+0x1)
    #1 0x20 in std::vector<int, std::allocator<int>>::at(unsigned long) /usr/include/vector:1
    #2 0x30 in void temper::(anonymous namespace)::copy<temper::Q<4> >(int) const /src/a.cc:2:3
    #3 0x40 in temper::Stream::launch(temper::Kernel const&) /src/b.cc:4

allocated by thread T0 here:
    #0 0x50 in temper::allocate() /src/c.cc:5)";
  EXPECT_THAT(extract_top_frames(kLog), ElementsAre("temper::copy", "temper::Stream::launch"));
  EXPECT_EQ(extract_fatal_line(kLog), "==7==ERROR: AddressSanitizer: SEGV on unknown address");
}

}  // namespace
}  // namespace temper::fuzz
