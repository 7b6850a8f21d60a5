#include "runtime/base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <mutex>

#include "runtime/base/error.h"

namespace temper {
namespace {

// The address range of a mapping, in a list that the signal handler reads without a lock. Records
// are reused and never freed.
struct RangeRecord {
  std::atomic<bool> is_in_use = true;
  std::atomic<std::byte*> start = nullptr;  // Set last and cleared first.
  std::atomic<size_t> size = 0;
  std::atomic<bool> has_faulted = false;
  RangeRecord* next = nullptr;
};

// A signal handler has no other way to reach its state.
std::atomic<RangeRecord*> first_record = nullptr;
struct sigaction previous_action;

// Replaces the mapping that contains `address` with zeros. Returns false if there is none.
bool replace_faulting_mapping(const std::byte* address) {
  for (RangeRecord* record = first_record; record != nullptr; record = record->next) {
    std::byte* const start = record->start;
    const size_t size = record->size;
    if (start == nullptr || address < start || address >= start + size) continue;
    if (record->start != start) continue;  // Another thread has reused the record.
    record->has_faulted = true;
    return mmap(start, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) !=
           MAP_FAILED;
  }
  return false;
}

void handle_bus_error(int number, siginfo_t* info, void* /*context*/) {
  const bool is_fault = info->si_code > 0;
  if (is_fault && replace_faulting_mapping(static_cast<std::byte*>(info->si_addr))) return;
  // On return the faulting instruction runs again, under the previous action.
  sigaction(number, &previous_action, nullptr);
  if (!is_fault) raise(number);
}

void install_bus_error_handler() {
  struct sigaction action{};
  action.sa_sigaction = handle_bus_error;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGBUS, &action, &previous_action);
}

RangeRecord& acquire_record() {
  static std::once_flag once;
  std::call_once(once, install_bus_error_handler);
  for (RangeRecord* record = first_record; record != nullptr; record = record->next) {
    if (!record->is_in_use.exchange(true)) return *record;
  }
  auto* record = new RangeRecord{.next = first_record};
  while (!first_record.compare_exchange_weak(record->next, record)) {
  }
  return *record;
}

bool is_same_time(const timespec& left, const timespec& right) {
  return left.tv_sec == right.tv_sec && left.tv_nsec == right.tv_nsec;
}

class Mapping {
 public:
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  explicit Mapping(const std::string& path)
      : file_(path, O_RDONLY | O_NONBLOCK), status_(read_status()) {
    if (!S_ISREG(status_.st_mode)) {
      fail(ErrorCode::invalid_argument, "cannot map '{}': it is not a regular file", path);
    }
    const auto size = static_cast<size_t>(status_.st_size);
    record_.reset(&acquire_record());
    record_->has_faulted = false;
    record_->size = size;
    if (size == 0) return;
    void* const start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file_.get_descriptor(), 0);
    if (start == MAP_FAILED) throw_file_error("map", path);
    record_->start = static_cast<std::byte*>(start);
  }

  std::span<const std::byte> get_bytes() const { return {record_->start.load(), record_->size}; }

  void check_unchanged() {
    const std::scoped_lock lock(mutex_);
    const struct stat status = read_status();
    has_changed_ = has_changed_ || record_->has_faulted || indicates_write(status);
    if (has_changed_) {
      fail(ErrorCode::invalid_model,
           "{}: the file was overwritten, truncated or unreadable while in use; load the model "
           "again. To replace a model that is in use, write a new file and rename it",
           file_.get_path());
    }
    status_ = status;
  }

 private:
  struct ReleaseRecord {
    void operator()(RangeRecord* record) const {
      if (std::byte* const start = record->start.exchange(nullptr)) munmap(start, record->size);
      record->is_in_use = false;
    }
  };

  struct stat read_status() const {
    struct stat status{};
    if (fstat(file_.get_descriptor(), &status) != 0) throw_file_error("read", file_.get_path());
    return status;
  }

  // Returns whether the difference between `status` and the previous one means a write.
  bool indicates_write(const struct stat& status) const {
    if (status.st_size != status_.st_size || !is_same_time(status.st_mtim, status_.st_mtim)) {
      return true;
    }
    if (is_same_time(status.st_ctim, status_.st_ctim)) return false;
    // `cp -p` can restore the modification time, but not the change time, which these also update.
    struct stat at_path{};
    const bool is_renamed =
        stat(file_.get_path().c_str(), &at_path) != 0 || at_path.st_ino != status.st_ino;
    return !is_renamed && status.st_nlink == status_.st_nlink &&
           status.st_mode == status_.st_mode && status.st_uid == status_.st_uid &&
           status.st_gid == status_.st_gid;
  }

  File file_;
  std::mutex mutex_;
  struct stat status_;
  bool has_changed_ = false;
  std::unique_ptr<RangeRecord, ReleaseRecord> record_;
};

// The deleter of a mapping's SharedBytes::owner, by which check_file_unchanged() recognizes it.
struct MappingOwner {
  std::shared_ptr<Mapping> mapping;

  void operator()(const void* /*bytes*/) { mapping.reset(); }
};

}  // namespace

SharedBytes map_file(const std::string& path) {
  const auto mapping = std::make_shared<Mapping>(path);
  const std::span<const std::byte> bytes = mapping->get_bytes();
  if (bytes.empty()) return {};
  return {bytes, std::shared_ptr<const void>(bytes.data(), MappingOwner{mapping}), true};
}

void check_file_unchanged(const SharedBytes& bytes) {
  if (const auto* owner = std::get_deleter<MappingOwner>(bytes.owner)) {
    owner->mapping->check_unchanged();
  }
}

}  // namespace temper
