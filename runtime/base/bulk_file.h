// A double-buffered writer for files of several gigabytes.
#pragma once

#include <cstddef>
#include <future>
#include <memory>
#include <string>
#include <string_view>

#include "runtime/base/file.h"

namespace temper {

// Like AtomicFile, but full buffers are written asynchronously, so a later call may report an
// earlier write error. It uses O_DIRECT where the file system supports it, so the file evicts
// nothing from the page cache and commit() returns quickly.
class BulkFile {
 public:
  static constexpr size_t kBufferBytes = size_t{4} << 20;

  explicit BulkFile(std::string path);
  ~BulkFile();

  void write(std::string_view bytes);
  // Flushes the buffers, syncs the file and renames it to its final path.
  void commit();

 private:
  struct AlignedDeleter {
    void operator()(char* buffer) const;
  };

  void wait_for_pending_write();

  std::string path_;
  File temporary_file_;
  std::unique_ptr<char, AlignedDeleter> active_buffer_;
  size_t active_size_ = 0;
  std::unique_ptr<char, AlignedDeleter> pending_buffer_;
  // Declared last, so that it completes before the buffers are freed.
  std::future<void> pending_write_;
};

}  // namespace temper
