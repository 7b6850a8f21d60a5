// File I/O. Every error names the path and the system error. A missing path is `not_found`, a full
// disk is `limit_exceeded`, and any other failure is `invalid_argument`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace temper {

// A read-only byte span with shared ownership of its storage.
struct SharedBytes {
  std::span<const std::byte> span;
  std::shared_ptr<const void> owner;
  bool is_mapped = false;  // True for a memory-mapped file, on which release_pages() may be called.

  // Takes ownership of `contents`, a std::string or a std::vector.
  template <class Container>
  static SharedBytes from_container(Container contents) {
    auto storage = std::make_shared<const Container>(std::move(contents));
    const auto bytes = std::as_bytes(std::span(*storage));
    return {bytes, std::move(storage)};
  }

  SharedBytes subspan(size_t offset, size_t size) const {
    return {span.subspan(offset, size), owner, is_mapped};
  }
  std::string_view as_text() const {
    return {reinterpret_cast<const char*>(span.data()), span.size()};
  }
};

// An open file descriptor.
class File {
 public:
  // `flags` are those of open(2).
  File(std::string path, int flags);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  int get_descriptor() const { return descriptor_; }
  const std::string& get_path() const { return path_; }
  uint64_t size() const;
  void write(std::string_view bytes) const;
  // Syncs the file to disk, then renames it to `final_path`.
  void commit_as(const std::string& final_path) const;

 private:
  std::string path_;
  int descriptor_;
};

// A file that is written under a temporary name and renamed to `path` by commit(). Without commit()
// no file is left.
class AtomicFile {
 public:
  explicit AtomicFile(std::string path);
  ~AtomicFile();

  void write(std::string_view bytes) { temporary_file_.write(bytes); }
  void commit() { temporary_file_.commit_as(path_); }

 private:
  std::string path_;
  File temporary_file_;
};

// Memory-maps the regular file at `path`, read-only.
SharedBytes map_file(const std::string& path);
// Releases the physical pages that lie entirely inside `bytes`, a part of a mapped file. A later
// access reads them from the file again.
void release_pages(std::span<const std::byte> bytes);

// These also read pipes. They throw `limit_exceeded` if the input exceeds `max_bytes`.
std::string read_file(const std::string& path, uint64_t max_bytes = uint64_t{1} << 32);
std::string read_standard_input(uint64_t max_bytes = uint64_t{1} << 32);

// Calls `on_chunk` with consecutive chunks of the file at `path`, which may have any size.
void read_file_in_chunks(const std::string& path,
                         const std::function<void(std::string_view)>& on_chunk);

void write_file_atomically(const std::string& path, std::string_view contents);

uint64_t get_file_size(const std::string& path);
bool is_file(const std::string& path);
bool is_directory(const std::string& path);
// Creates the directory `path` and any missing parents.
void create_directories(const std::string& path);
// Returns the sorted names of the entries of the directory `path`.
std::vector<std::string> list_directory(const std::string& path);
// Removes a file or a directory tree, ignoring errors.
void remove_recursively(const std::string& path);

// A new directory under the system's temporary directory. The destructor removes it recursively.
class TemporaryDirectory {
 public:
  TemporaryDirectory();
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory();

  const std::string& get_path() const { return path_; }
  std::string operator/(std::string_view name) const { return path_ + "/" + std::string(name); }

 private:
  std::string path_;
};

// Throws the error for `errno`: "cannot ACTION 'PATH': REASON".
[[noreturn]] void throw_file_error(std::string_view action, std::string_view path);

}  // namespace temper
