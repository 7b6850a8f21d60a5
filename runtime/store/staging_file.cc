#include "runtime/store/staging_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <random>

#include "runtime/base/error.h"
#include "runtime/store/digest.h"

namespace temper {
namespace {

constexpr size_t kKeyDigitCount = 16;

void remove_abandoned_staging_directories(const std::string& store_directory) {
  const BlobLocks locks(store_directory);
  for (const std::string& key : list_directory_if_exists(store_directory + "/work")) {
    if (is_hexadecimal(key, kKeyDigitCount) && locks.try_lock_for_removal(key)) {
      remove_recursively(fmt::format("{}/work/{}", store_directory, key));
    }
  }
}

}  // namespace

StagingDirectory::StagingDirectory(const std::string& store_directory) : locks_(store_directory) {
  remove_abandoned_staging_directories(store_directory);
  std::random_device random;
  const std::string key = fmt::format("{:08x}{:08x}", random(), random());
  locks_.pin(key);
  path_ = fmt::format("{}/work/{}", store_directory, key);
  create_directories(path_);
}

StagingDirectory::~StagingDirectory() { remove_recursively(path_); }

StagingFile::StagingFile(const std::string& store_directory)
    : staging_directory_(store_directory),
      file_(staging_directory_.get_path() + "/draft", O_WRONLY | O_CREAT | O_EXCL) {}

void publish_file(const File& file, const std::string& path) {
  file.commit_as(path);
  const File directory(path.substr(0, path.rfind('/')), O_RDONLY | O_DIRECTORY);
  // Some file systems cannot fsync a directory, and return EINVAL.
  if (fsync(directory.get_descriptor()) != 0 && errno != EINVAL)
    throw_file_error("write", directory.get_path());
}

std::vector<std::string> list_directory_if_exists(const std::string& directory) {
  try {
    return list_directory(directory);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::not_found && !is_file(directory)) throw;
    return {};
  }
}

}  // namespace temper
