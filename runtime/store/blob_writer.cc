#include "runtime/store/blob_writer.h"

#include "runtime/base/error.h"
#include "runtime/formats/printable.h"
#include "runtime/store/blobs.h"

namespace temper {

void BlobWriter::write(std::string_view bytes) {
  staging_file_.get_file().write(bytes);
  hash_.update(bytes);
}

const std::string& BlobWriter::finish_digest() {
  if (digest_.empty()) digest_ = "sha256:" + hash_.finish();
  return digest_;
}

void BlobWriter::commit(std::string_view expected) {
  if (finish_digest() != expected) {
    fail(ErrorCode::invalid_argument, "digest mismatch: expected {}, but the contents have {}",
         make_printable(expected), finish_digest());
  }
  // Pin it, so that a garbage collection that has just selected an old copy does not remove the new
  // one.
  const BlobLocks locks(store_directory_);
  locks.pin(get_digest_hex(expected));
  publish_blob(store_directory_, staging_file_.get_file(), expected);
}

}  // namespace temper
