#include "runtime/base/bulk_file.h"

#include <sys/resource.h>

#include <csignal>

#include "runtime/base/error_testing.h"

namespace temper {
namespace {

constexpr size_t kBufferBytes = BulkFile::kBufferBytes;

TEST(BulkFile, WritesChunksInOrderAndCreatesFileOnlyAtCommit) {
  const TemporaryDirectory directory;
  BulkFile file(directory / "out");
  std::string expected;
  char character = 'a';
  for (const size_t size :
       {size_t{0}, size_t{5}, kBufferBytes - 5, 2 * kBufferBytes + 1, size_t{4097}}) {
    const std::string chunk(size, character++);
    file.write(chunk);
    expected += chunk;
  }
  EXPECT_FALSE(is_file(directory / "out"));
  file.commit();
  EXPECT_TRUE(read_file(directory / "out") == expected);
}

TEST(BulkFile, ReportsAsyncWriteErrorAndLeavesNoFile) {
  const TemporaryDirectory directory;
  rlimit original_limit{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &original_limit), 0);
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  // The direct write fails completely at the first limit, and is a short write at the second.
  for (const rlim_t bytes : {1000, 8192}) {
    const rlimit limit{bytes, original_limit.rlim_max};
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
    const auto write = [&] {
      BulkFile file(directory / "out");
      file.write(std::string(kBufferBytes, 'x'));
      file.commit();
    };
    EXPECT_THAT(write, FailsWith(ErrorCode::limit_exceeded, "cannot write"));
    setrlimit(RLIMIT_FSIZE, &original_limit);
    EXPECT_THAT(list_directory(directory.get_path()), testing::IsEmpty());
  }
  std::signal(SIGXFSZ, handler);
}

}  // namespace
}  // namespace temper
