#include "runtime/base/bulk_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <new>
#include <utility>

#include "runtime/base/temporary_name.h"

namespace temper {
namespace {

constexpr std::align_val_t kAlignment{4096};

// Writes `bytes` with O_DIRECT. If that fails or is short, a buffered write completes it or throws.
void write_direct(const File& file, std::string_view bytes) {
  if (fcntl(file.get_descriptor(), F_SETFL, O_DIRECT) == 0) {
    const ssize_t count = ::write(file.get_descriptor(), bytes.data(), bytes.size());
    bytes.remove_prefix(std::max<ssize_t>(count, 0));
    fcntl(file.get_descriptor(), F_SETFL, 0);
  }
  file.write(bytes);
}

}  // namespace

void BulkFile::AlignedDeleter::operator()(char* buffer) const {
  ::operator delete(buffer, kAlignment);
}

BulkFile::BulkFile(std::string path)
    : path_(std::move(path)),
      temporary_file_(make_temporary_name(path_), O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW) {}

BulkFile::~BulkFile() { unlink(temporary_file_.get_path().c_str()); }

void BulkFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    if (!active_buffer_)
      active_buffer_.reset(static_cast<char*>(::operator new(kBufferBytes, kAlignment)));
    const size_t count =
        bytes.copy(active_buffer_.get() + active_size_, kBufferBytes - active_size_);
    bytes.remove_prefix(count);
    active_size_ += count;
    if (active_size_ < kBufferBytes) return;
    wait_for_pending_write();
    std::swap(active_buffer_, pending_buffer_);
    active_size_ = 0;
    pending_write_ = std::async(
        [this] { write_direct(temporary_file_, {pending_buffer_.get(), kBufferBytes}); });
  }
}

void BulkFile::commit() {
  wait_for_pending_write();
  temporary_file_.write({active_buffer_.get(), active_size_});
  temporary_file_.commit_as(path_);
}

void BulkFile::wait_for_pending_write() {
  if (pending_write_.valid()) pending_write_.get();
}

}  // namespace temper
