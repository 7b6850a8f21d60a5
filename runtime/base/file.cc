#include "runtime/base/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>

#include "runtime/base/error.h"
#include "runtime/base/temporary_name.h"
#include "runtime/base/units.h"

namespace temper {
namespace {

[[noreturn]] void throw_system_error(std::error_code reason, std::string_view action,
                                     std::string_view path) {
  ErrorCode code = ErrorCode::invalid_argument;
  switch (reason.value()) {
    case ENOENT: code = ErrorCode::not_found; break;
    case ENOMEM: code = ErrorCode::out_of_memory; break;
    case ENOSPC:
    case EDQUOT:
    case EFBIG: code = ErrorCode::limit_exceeded; break;
    default: break;
  }
  fail(code, "cannot {} '{}': {}", action, path, reason.message());
}

struct stat get_file_status(const File& file) {
  struct stat status{};
  if (fstat(file.get_descriptor(), &status) != 0) throw_file_error("examine", file.get_path());
  return status;
}

void read_chunks(int descriptor, std::string_view name,
                 const std::function<void(std::string_view)>& on_chunk) {
  constexpr size_t kChunkBytes = 256 * kKiB;
  const auto chunk = std::make_unique_for_overwrite<char[]>(kChunkBytes);
  while (true) {
    const ssize_t count = TEMP_FAILURE_RETRY(read(descriptor, chunk.get(), kChunkBytes));
    if (count < 0) throw_file_error("read", name);
    if (count == 0) return;
    on_chunk({chunk.get(), static_cast<size_t>(count)});
  }
}

std::string read_to_end(int descriptor, std::string_view name, uint64_t max_bytes) {
  const auto check_size = [&](uint64_t size) {
    if (size <= max_bytes) return;
    fail(ErrorCode::limit_exceeded, "'{}' is larger than the limit of {}", name,
         format_bytes(max_bytes));
  };
  std::string contents;
  if (struct stat status{}; fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode)) {
    check_size(static_cast<uint64_t>(status.st_size));
    contents.reserve(static_cast<size_t>(status.st_size));
  }
  read_chunks(descriptor, name, [&](std::string_view chunk) {
    check_size(contents.size() + chunk.size());
    contents += chunk;
  });
  return contents;
}

}  // namespace

void throw_file_error(std::string_view action, std::string_view path) {
  throw_system_error({errno, std::generic_category()}, action, path);
}

File::File(std::string path, int flags)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) throw_file_error((flags & O_CREAT) != 0 ? "create" : "open", path_);
}

File::~File() { close(descriptor_); }

uint64_t File::size() const { return static_cast<uint64_t>(get_file_status(*this).st_size); }

void File::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(::write(descriptor_, bytes.data(), bytes.size()));
    if (count < 0) throw_file_error("write", path_);
    bytes.remove_prefix(static_cast<size_t>(count));
  }
}

void File::commit_as(const std::string& final_path) const {
  if (fdatasync(descriptor_) != 0) throw_file_error("write", path_);
  if (rename(path_.c_str(), final_path.c_str()) != 0) throw_file_error("create", final_path);
}

AtomicFile::AtomicFile(std::string path)
    : path_(std::move(path)),
      temporary_file_(make_temporary_name(path_), O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW) {}

AtomicFile::~AtomicFile() { unlink(temporary_file_.get_path().c_str()); }

void release_pages(std::span<const std::byte> bytes) {
  const auto page = static_cast<size_t>(getpagesize());
  void* start = const_cast<std::byte*>(bytes.data());
  size_t size = bytes.size();
  if (std::align(page, page, start, size) != nullptr) {
    madvise(start, size / page * page, MADV_DONTNEED);
  }
}

std::string read_file(const std::string& path, uint64_t max_bytes) {
  return read_to_end(File(path, O_RDONLY).get_descriptor(), path, max_bytes);
}

std::string read_standard_input(uint64_t max_bytes) {
  return read_to_end(STDIN_FILENO, "standard input", max_bytes);
}

void read_file_in_chunks(const std::string& path,
                         const std::function<void(std::string_view)>& on_chunk) {
  read_chunks(File(path, O_RDONLY).get_descriptor(), path, on_chunk);
}

void write_file_atomically(const std::string& path, std::string_view contents) {
  AtomicFile file(path);
  file.write(contents);
  file.commit();
}

uint64_t get_file_size(const std::string& path) { return File(path, O_RDONLY).size(); }

bool is_file(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored);
}

bool is_directory(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored);
}

void create_directories(const std::string& path) {
  std::error_code reason;
  std::filesystem::create_directories(path, reason);
  if (reason) throw_system_error(reason, "create the directory", path);
}

std::vector<std::string> list_directory(const std::string& path) {
  std::vector<std::string> names;
  std::error_code reason;
  for (std::filesystem::directory_iterator entry(path, reason); entry != end(entry);
       entry.increment(reason)) {
    names.push_back(entry->path().filename());
  }
  if (reason) throw_system_error(reason, "list", path);
  std::ranges::sort(names);
  return names;
}

void remove_recursively(const std::string& path) {
  std::error_code ignored;
  std::filesystem::remove_all(path, ignored);
}

TemporaryDirectory::TemporaryDirectory()
    : path_(std::filesystem::temp_directory_path() / "temper-XXXXXX") {
  if (mkdtemp(path_.data()) == nullptr) throw_file_error("create the directory", path_);
}

TemporaryDirectory::~TemporaryDirectory() { remove_recursively(path_); }

}  // namespace temper
