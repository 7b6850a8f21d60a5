#include "runtime/base/mapped_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <thread>

#include "runtime/base/error_testing.h"

namespace temper {
namespace {

class MappedFileTest : public testing::Test {
 protected:
  static constexpr size_t kSize = 1 << 16;

  MappedFileTest() {
    write_file_atomically(path, std::string(kSize, 'a'));
    reset_modification_time();
    bytes = map_file(path).subspan(1, kSize - 1);
    // File times advance in ticks of at most 10 ms.
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }

  void reset_modification_time() const {
    const std::array<timespec, 2> times = {};
    ASSERT_EQ(utimensat(AT_FDCWD, path.c_str(), times.data(), 0), 0);
  }
  void overwrite_file() const { File(path, O_WRONLY).write(std::string(kSize, 'b')); }
  void expect_change_reported() const {
    EXPECT_THAT([&] { check_file_unchanged(bytes); }, FailsWith(ErrorCode::invalid_model, path));
  }

  TemporaryDirectory directory;
  std::string path = directory / "model";
  SharedBytes bytes;
};

TEST_F(MappedFileTest, TruncatedFileReadsAsZerosAndIsReported) {
  ASSERT_EQ(truncate(path.c_str(), 0), 0);
  EXPECT_EQ(bytes.as_text().back(), '\0');
  expect_change_reported();
}

TEST_F(MappedFileTest, OverwriteIsReported) {
  overwrite_file();
  expect_change_reported();
}

TEST_F(MappedFileTest, OverwriteWithSameSizeAndModificationTimeIsReported) {
  overwrite_file();
  reset_modification_time();
  expect_change_reported();
}

TEST_F(MappedFileTest, ChangesThatPreserveContentsAreAccepted) {
  ASSERT_EQ(chmod(path.c_str(), 0400), 0);
  check_file_unchanged(bytes);
  ASSERT_EQ(link(path.c_str(), (directory / "link").c_str()), 0);
  check_file_unchanged(bytes);
  ASSERT_EQ(rename(path.c_str(), (directory / "renamed").c_str()), 0);
  check_file_unchanged(bytes);
  write_file_atomically(directory / "renamed", "other");
  remove_recursively(directory / "link");
  check_file_unchanged(bytes);
  EXPECT_EQ(bytes.as_text(), std::string(kSize - 1, 'a'));
}

TEST_F(MappedFileTest, OtherBusErrorsStillEndTheProcess) { EXPECT_DEATH(raise(SIGBUS), ""); }

}  // namespace
}  // namespace temper
