#include "runtime/store/blobs.h"

#include <sys/stat.h>

#include "runtime/base/error.h"
#include "runtime/base/log.h"
#include "runtime/base/units.h"
#include "runtime/formats/printable.h"
#include "runtime/store/digest.h"
#include "runtime/store/staging_file.h"

namespace temper {
namespace {

constexpr std::string_view kAlgorithm = "sha256:";
// Smaller files get no stamp: they hash in tens of milliseconds, and may be written twice within
// one tick of the file system's clock.
constexpr uint64_t kMinStampedBytes = 16 * kMiB;

// A file's current identity and timestamps, in the form stored under verified/.
class VerificationStamp {
 public:
  VerificationStamp(const std::string& store_directory, const std::string& path,
                    std::string_view digest) {
    struct stat file{};
    if (store_directory.empty() || stat(path.c_str(), &file) != 0 ||
        static_cast<uint64_t>(file.st_size) < kMinStampedBytes) {
      return;
    }
    directory_ = store_directory + "/verified";
    path_ = fmt::format("{}/{}-{}", directory_, get_digest_hex(digest), file.st_ino);
    // The ctime is included because no program can set it.
    text_ = fmt::format("{} {} {}.{} {}.{}\n", file.st_dev, file.st_size, file.st_mtim.tv_sec,
                        file.st_mtim.tv_nsec, file.st_ctim.tv_sec, file.st_ctim.tv_nsec);
  }

  bool matches_stored_stamp() const { return is_file(path_) && read_file(path_) == text_; }

  // Writes the stamp if `intact`, and otherwise removes it. A read-only store still works, and only
  // hashes before each load and not beside it.
  void record(bool intact) const {
    if (path_.empty()) return;
    try {
      if (!intact) return remove_recursively(path_);
      if (matches_stored_stamp()) return;
      create_directories(directory_);
      write_file_atomically(path_, text_);
    } catch (const Error& error) {
      log(LogLevel::debug, "{}", error.what());
    }
  }

 private:
  std::string directory_;
  std::string path_;
  std::string text_;
};

}  // namespace

bool is_digest(std::string_view text) {
  return text.starts_with(kAlgorithm) && is_hexadecimal(text.substr(kAlgorithm.size()), 64);
}

std::string_view get_digest_hex(std::string_view digest) {
  if (!is_digest(digest)) {
    fail(ErrorCode::invalid_argument, "invalid digest '{}': write sha256: and 64 digits of 0-9a-f",
         make_printable(digest));
  }
  return digest.substr(kAlgorithm.size());
}

std::string compute_digest(std::string_view bytes) {
  Digest hash = Digest::make_sha256();
  hash.update(bytes);
  return std::string(kAlgorithm) + hash.finish();
}

std::string get_blob_path(const std::string& store_directory, std::string_view digest) {
  return fmt::format("{}/blobs/sha256-{}", store_directory, get_digest_hex(digest));
}

bool verify_blob(const std::string& store_directory, const std::string& path,
                 std::string_view digest, const std::function<void(std::string_view)>& on_chunk) {
  if (!is_file(path)) return false;
  // Created before hashing, so that a concurrent modification invalidates the stamp.
  const VerificationStamp stamp(store_directory, path, digest);
  Digest hash = Digest::make_sha256();
  read_file_in_chunks(path, [&](std::string_view chunk) {
    hash.update(chunk);
    if (on_chunk) on_chunk(chunk);
  });
  const bool intact = hash.finish() == get_digest_hex(digest);
  stamp.record(intact);
  return intact;
}

bool has_verification_stamp(const std::string& store_directory, const std::string& path,
                            std::string_view digest) {
  return VerificationStamp(store_directory, path, digest).matches_stored_stamp();
}

std::chrono::system_clock::time_point get_modification_time(const std::string& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) throw_file_error("examine", path);
  return std::chrono::system_clock::from_time_t(status.st_mtim.tv_sec) +
         std::chrono::nanoseconds(status.st_mtim.tv_nsec);
}

void publish_blob(const std::string& store_directory, const File& file, std::string_view digest) {
  const std::string path = get_blob_path(store_directory, digest);
  publish_file(file, path);
  VerificationStamp(store_directory, path, digest).record(true);
}

}  // namespace temper
