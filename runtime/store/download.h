// Resumable, verified downloads of single files.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "runtime/store/retry.h"

namespace temper {

struct Download {
  std::string url;
  std::string token;
  std::string path;
  uint64_t size;
  std::string digest;  // SHA-256 (64 hexadecimal digits) or a Git blob's id (40).
  std::function<void(uint64_t completed_bytes)> progress;
  TransferOptions transfer_options = {};
  TokenRenewer renew_token = {};
  // If set, it is called with the partial file's path each time that its size doubles, until it
  // returns true. If it throws, the download stops and the partial file is removed.
  std::function<bool(const std::string& partial_path)> check_prefix = {};
};

// Downloads `job.url` to `job.path`, unless that file already has the expected digest. Received
// bytes are stored in a separate partial file, from which a later call resumes. A digest mismatch
// throws `invalid_model`. Only one caller at a time may download to a path.
void download_file(const Download& job);

// Sends `request` with retries, and stores a response of at most `max_bytes` in `body`.
HttpResponse fetch_text(HttpRequest request, uint64_t max_bytes, std::string& body);

// Throws, with the cause from `response`, unless it is a success: `limit_exceeded` for a rate
// limit, and otherwise `not_found`.
void require_success(const HttpResponse& response, const std::string& url);

}  // namespace temper
