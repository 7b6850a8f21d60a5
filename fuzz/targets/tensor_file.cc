#include "fuzz/targets/tensor_file.h"

#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

namespace temper::fuzz {

TensorFile::TensorFile()
    : descriptor_(memfd_create("tensors", MFD_CLOEXEC)),
      path_(fmt::format("/proc/{}/fd/{}", getpid(), descriptor_.get_number())) {
  if (descriptor_.get_number() < 0) throw_file_error("create", "shared memory for tensors");
}

void TensorFile::reset(uint64_t size) const {
  if (ftruncate(descriptor_.get_number(), 0) != 0 ||
      ftruncate(descriptor_.get_number(), static_cast<off_t>(size)) != 0) {
    throw_file_error("resize", path_);
  }
}

void TensorFile::write(uint64_t offset, std::span<const std::byte> bytes) const {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = pwrite(descriptor_.get_number(), &bytes[done], bytes.size() - done,
                                 static_cast<off_t>(offset + done));
    if (count <= 0) throw_file_error("write", path_);
    done += static_cast<size_t>(count);
  }
}

std::optional<std::vector<std::byte>> TensorFile::read(uint64_t offset, uint64_t size) const {
  std::vector<std::byte> bytes(size);
  for (size_t done = 0; done < size;) {
    const ssize_t count = pread(descriptor_.get_number(), &bytes[done], size - done,
                                static_cast<off_t>(offset + done));
    if (count <= 0) return std::nullopt;
    done += static_cast<size_t>(count);
  }
  return bytes;
}

}  // namespace temper::fuzz
