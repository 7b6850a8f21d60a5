// Paths and integrity checks of content-addressed blobs.
#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <string_view>

#include "runtime/base/file.h"

namespace temper {

// Returns true if `text` is "sha256:" followed by 64 lower-case hexadecimal digits.
bool is_digest(std::string_view text);
// Returns the hexadecimal part of `digest`. Throws `invalid_argument` if it is malformed.
std::string_view get_digest_hex(std::string_view digest);
std::string compute_digest(std::string_view bytes);

std::string get_blob_path(const std::string& store_directory, std::string_view digest);

// Returns true if the file at `path` exists and hashes to `digest`, and records the result in a
// verification stamp under `store_directory`. `on_chunk` is called for each chunk read, and may
// throw.
bool verify_blob(const std::string& store_directory, const std::string& path,
                 std::string_view digest,
                 const std::function<void(std::string_view)>& on_chunk = nullptr);

// Returns true if the file at `path` is large, and has the inode, size and timestamps that it had
// when it was last verified. Its contents can still have been corrupted on the disk.
bool has_verification_stamp(const std::string& store_directory, const std::string& path,
                            std::string_view digest);

std::chrono::system_clock::time_point get_modification_time(const std::string& path);

// Renames the complete `file` to the blob path of `digest`, which the caller has computed.
void publish_blob(const std::string& store_directory, const File& file, std::string_view digest);

}  // namespace temper
