#include "runtime/store/blob_locks.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <charconv>

#include "runtime/base/error.h"

namespace temper {
namespace {

constexpr off_t kManifestsOffset = 0;

// Keys with the same first 15 digits share an offset, which at worst makes one of them wait.
off_t get_pin_offset(std::string_view key) {
  off_t number = 0;
  const std::string_view digits = key.substr(0, 15);
  std::from_chars(digits.begin(), digits.end(), number, 16);
  return 1 + 2 * number;
}

off_t get_download_offset(std::string_view key) { return get_pin_offset(key) + 1; }

// Sets an open-file-description lock, so that threads exclude each other as processes do. Returns
// false if it is held elsewhere.
bool set_lock(const File& file, int command, short type, off_t byte) {
  flock range = {.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
  if (TEMP_FAILURE_RETRY(fcntl(file.get_descriptor(), command, &range)) == 0) return true;
  if (errno != EAGAIN && errno != EACCES) throw_file_error("lock", file.get_path());
  return false;
}

// Creates the store's directories, and returns the path of its lock file.
std::string prepare_lock_file(const std::string& store_directory) {
  if (store_directory.empty()) {
    fail(ErrorCode::invalid_argument,
         "there is no directory for models: set TEMPER_MODELS or HOME");
  }
  for (const char* name : {"/blobs", "/manifests", "/work"})
    create_directories(store_directory + name);
  return store_directory + "/lock";
}

}  // namespace

BlobLocks::BlobLocks(const std::string& store_directory)
    : file_(prepare_lock_file(store_directory), O_RDWR | O_CREAT) {}

void BlobLocks::pin(std::string_view key) const {
  set_lock(file_, F_OFD_SETLKW, F_RDLCK, get_pin_offset(key));
}

bool BlobLocks::try_lock_for_removal(std::string_view key) const {
  return set_lock(file_, F_OFD_SETLK, F_WRLCK, get_pin_offset(key));
}

void BlobLocks::lock_manifests() const { set_lock(file_, F_OFD_SETLKW, F_WRLCK, kManifestsOffset); }

bool BlobLocks::try_lock_download(std::string_view key) const {
  return set_lock(file_, F_OFD_SETLK, F_WRLCK, get_download_offset(key));
}

}  // namespace temper
