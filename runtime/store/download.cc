#include "runtime/store/download.h"

#include <fcntl.h>
#include <unistd.h>

#include "runtime/base/error.h"
#include "runtime/base/file.h"
#include "runtime/store/digest.h"

namespace temper {
namespace {

// Returns an unfinished hash of the file at `path`, in the algorithm that `job.digest` uses.
Digest hash_file(const Download& job, const std::string& path) {
  Digest digest =
      job.digest.size() == 64 ? Digest::make_sha256() : Digest::make_git_blob_sha1(job.size);
  read_file_in_chunks(path, [&](std::string_view chunk) {
    job.transfer_options.throw_if_cancelled();
    digest.update(chunk);
  });
  return digest;
}

// Calls `job.check_prefix` on the schedule that Download describes.
class PrefixChecker {
 public:
  PrefixChecker(const Download& job, std::string partial_path)
      : job_(job),
        partial_path_(std::move(partial_path)),
        next_size_(job.check_prefix ? 1 : UINT64_MAX) {}

  void on_progress(uint64_t completed_bytes) {
    if (completed_bytes < next_size_) return;
    try {
      next_size_ = job_.check_prefix(partial_path_) ? UINT64_MAX : 2 * completed_bytes;
    } catch (const Error&) {
      unlink(partial_path_.c_str());
      throw;
    }
  }

 private:
  const Download& job_;
  std::string partial_path_;
  uint64_t next_size_;
};

// Appends the missing bytes to `partial`, and returns the digest of the complete file.
std::string download_remainder(const Download& job, const File& partial) {
  uint64_t completed_bytes = partial.size();
  Digest digest = hash_file(job, partial.get_path());
  if (completed_bytes >= job.size) return digest.finish();
  PrefixChecker prefix_checker(job, partial.get_path());
  const auto receive = [&](uint64_t offset, std::string_view bytes) {
    if (offset > completed_bytes || offset + bytes.size() > job.size) {
      fail(ErrorCode::invalid_model,
           "{}: the server sent bytes {} to {} of a file of {} bytes; expected offset {}", job.url,
           offset, offset + bytes.size(), job.size, completed_bytes);
    }
    bytes.remove_prefix(std::min<uint64_t>(completed_bytes - offset, bytes.size()));
    partial.write(bytes);
    digest.update(bytes);
    completed_bytes += bytes.size();
    prefix_checker.on_progress(completed_bytes);
    job.progress(completed_bytes);
  };
  job.progress(completed_bytes);
  const HttpResponse response = send_with_retries([&] {
    return HttpRequest{.url = job.url,
                       .token = job.token,
                       .start_offset = completed_bytes,
                       .receive = receive,
                       .transfer_options = job.transfer_options,
                       .renew_token = job.renew_token};
  });
  if (completed_bytes < job.size) {
    require_success(response, job.url);
    fail(ErrorCode::not_found, "{}: the server ended after {} of {} bytes; run again to resume",
         job.url, completed_bytes, job.size);
  }
  return digest.finish();
}

}  // namespace

void download_file(const Download& job) {
  if (is_file(job.path) && hash_file(job, job.path).finish() == job.digest) return;
  // The digest in the name prevents resuming from a partial file of another version.
  const File partial(fmt::format("{}.{}.partial", job.path, job.digest.substr(0, 16)),
                     O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW);
  const bool was_resumed = partial.size() > 0;
  std::string actual_digest = download_remainder(job, partial);
  if (actual_digest != job.digest && was_resumed) {
    if (ftruncate(partial.get_descriptor(), 0) != 0) throw_file_error("write", partial.get_path());
    actual_digest = download_remainder(job, partial);
  }
  if (actual_digest != job.digest) {
    unlink(partial.get_path().c_str());
    fail(ErrorCode::invalid_model, "{}: the download is corrupted: its digest is {}, not {}",
         job.url, actual_digest, job.digest);
  }
  partial.commit_as(job.path);
}

HttpResponse fetch_text(HttpRequest request, uint64_t max_bytes, std::string& body) {
  request.receive = [&](uint64_t offset, std::string_view bytes) {
    if (offset > max_bytes || offset + bytes.size() > max_bytes) {
      fail(ErrorCode::limit_exceeded, "{}: the response is longer than {} bytes", request.url,
           max_bytes);
    }
    body.resize(offset);
    body += bytes;
  };
  return send_with_retries([&] { return request; });
}

void require_success(const HttpResponse& response, const std::string& url) {
  if (response.is_success()) return;
  std::string advice;
  if (response.status == 401 || response.status == 403) {
    advice =
        "; check the name (a private or gated model on hf.co needs HF_TOKEN, or `hf auth login`)";
  } else if (const auto delay = response.get_requested_delay()) {
    advice = fmt::format("; try again in {} s", delay->count());
  } else if (response.is_transient() && !response.is_unreachable) {
    advice = "; try again later, and the download resumes";
  }
  fail(response.status == 429 ? ErrorCode::limit_exceeded : ErrorCode::not_found,
       "cannot download {}: {}{}", url, response.describe_failure(), advice);
}

}  // namespace temper
