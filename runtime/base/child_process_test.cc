#include "runtime/base/child_process.h"

#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/wait.h>

#include <csignal>

#include "runtime/base/error_testing.h"
#include "runtime/base/file.h"

namespace temper {
namespace {

TEST(ChildProcess, RedirectsStreamsAndClosesOtherDescriptors) {
  const TemporaryDirectory directory;
  const File output(directory / "output", O_WRONLY | O_CREAT);
  fcntl(output.get_descriptor(), F_SETFD, 0);
  const std::string script =
      fmt::format("test -e /proc/$$/fd/{} || echo closed; exit 7", output.get_descriptor());
  ChildProcess child({"sh", "-c", script}, {.output = output.get_descriptor()});
  const int status = child.wait_or_kill(Seconds{60});
  EXPECT_EQ(WEXITSTATUS(status), 7);
  EXPECT_EQ(child.wait_or_kill(Seconds{0}), status);
  EXPECT_EQ(read_file(output.get_path()), "closed\n");
}

TEST(ChildProcess, IsKilledAfterTheTimeout) {
  const int status = ChildProcess({"sleep", "100"}, {}).wait_or_kill(Seconds{0.01});
  EXPECT_EQ(WTERMSIG(status), SIGKILL);
}

TEST(ChildProcess, AMissingProgramIsAnError) {
  EXPECT_THAT([] { ChildProcess({"/no/such/program"}, {}); },
              FailsWith(ErrorCode::not_found, "/no/such/program"));
}

}  // namespace
}  // namespace temper
