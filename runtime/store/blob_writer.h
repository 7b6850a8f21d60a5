// Writes a new blob to the store incrementally.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "runtime/store/digest.h"
#include "runtime/store/staging_file.h"

namespace temper {

// Unless commit() is called, the destructor removes the partial file.
class BlobWriter {
 public:
  explicit BlobWriter(const std::string& store_directory)
      : store_directory_(store_directory), staging_file_(store_directory) {}

  void write(std::string_view bytes);
  // Returns "sha256:HEX" of the bytes written. write() must not be called afterwards.
  const std::string& finish_digest();
  // Publishes the blob. Throws `invalid_argument` if its digest is not `expected`. A blob that no
  // manifest references is removed after a day.
  void commit(std::string_view expected);

 private:
  std::string store_directory_;
  StagingFile staging_file_;
  Digest hash_ = Digest::make_sha256();
  std::string digest_;
};

}  // namespace temper
