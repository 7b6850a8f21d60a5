#include "fuzz/campaign/campaign_directory.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>

#include "fuzz/campaign/file_tree.h"
#include "runtime/base/random.h"

namespace temper::fuzz {
namespace {

constexpr uint64_t kMinQuota = kMiB;
constexpr uint64_t kBlockSize = 4 * kKiB;
// Byte 0 of the lock file stands for the directory, and each other byte for a campaign id.
constexpr uint64_t kDirectoryLockOffset = 0;

// Rounds `bytes` up to the block size of most file systems.
uint64_t estimate_disk_usage(uint64_t bytes) {
  return (bytes + kBlockSize - 1) / kBlockSize * kBlockSize;
}

uint64_t estimate_disk_usage(const FileContents& files) {
  uint64_t bytes = kBlockSize;
  for (const auto& [name, contents] : files) bytes += estimate_disk_usage(contents.size());
  return bytes;
}

uint64_t estimate_tree_disk_usage(const std::string& root) {
  if (!is_directory(root)) return 0;
  uint64_t bytes = 0;
  std::string directory;
  for (const std::string& path : list_files_recursively(root)) {
    const std::string parent = path.substr(0, path.rfind('/'));
    bytes += estimate_disk_usage(get_file_size(path)) + (parent == directory ? 0 : kBlockSize);
    directory = parent;
  }
  return bytes;
}

// Returns whether `name` is `final_name`, a dot, a number and `suffix`.
bool is_numbered_name(std::string_view name, const std::string& final_name,
                      std::string_view suffix) {
  if (!name.starts_with(final_name + '.')) return false;
  name.remove_prefix(final_name.size() + 1);
  const size_t digit_count = name.find_first_not_of("0123456789");
  return digit_count > 0 && digit_count != std::string_view::npos &&
         name.substr(digit_count) == suffix;
}

}  // namespace

CampaignDirectory::CampaignDirectory(const Campaign& campaign)
    : path_(campaign.output_directory),
      quota_(campaign.quota),
      is_exclusive_(campaign.kind == CampaignKind::stress) {
  if (quota_ && *quota_ < kMinQuota) {
    fail(ErrorCode::invalid_argument, "--quota is {}; use at least {}", format_bytes(*quota_),
         format_bytes(kMinQuota));
  }
  if (campaign.always_writes_record) create();
}

void CampaignDirectory::create() {
  if (is_created_) return;
  create_directories(path_);
  if (is_exclusive_) {
    if (!try_lock_byte(kDirectoryLockOffset)) {
      fail(ErrorCode::invalid_argument,
           "another campaign is running in '{}'; give each its own --out or --shard", path_);
    }
    remove_temporary_files(std::string(kHeartbeatFile));
  }
  // Reserve blocks for the heartbeat, its temporary file and this directory.
  if (quota_) used_bytes_ = estimate_tree_disk_usage(path_) + 3 * kBlockSize;
  is_created_ = true;
}

bool CampaignDirectory::try_lock_record(const Record& record) {
  if (!is_directory(path_)) return true;
  if (!try_lock_byte(1 + (Random(0, record.get_id()).next() >> 34))) return false;
  remove_temporary_files(record.get_id().append(kRecordExtension));
  return true;
}

std::optional<Record> CampaignDirectory::find_record(const Record& prototype) const {
  const std::string path = get_record_path(path_, prototype);
  return is_file(path) ? std::optional(read_record(path)) : std::nullopt;
}

std::vector<Record> CampaignDirectory::list_unfinished_records(const Record& prototype) const {
  std::vector<Record> records;
  if (!is_directory(path_)) return records;
  for (const std::string& name : list_directory(path_)) {
    if (!name.starts_with(prototype.get_id_prefix()) || !name.ends_with(kRecordExtension)) continue;
    Record record = read_record(get_path(name));
    const bool is_archived = get_record_path(path_, record) != get_path(name);
    if (!is_archived && record.state != Record::State::finished)
      records.push_back(std::move(record));
  }
  std::ranges::sort(records, std::greater(), &Record::start_time);
  return records;
}

void CampaignDirectory::archive_record(const Record& record) const {
  std::string archive_path;
  for (uint64_t number = 1; archive_path.empty() || is_file(archive_path); ++number) {
    archive_path = get_path(fmt::format("{}.{}{}", record.get_id(), number, kRecordExtension));
  }
  if (std::rename(get_record_path(path_, record).c_str(), archive_path.c_str()) != 0) {
    throw_file_error("create", archive_path);
  }
}

void CampaignDirectory::write_record(const Record& record) {
  const std::string path = get_record_path(path_, record);
  const std::string text = format_record(record);
  // The old record exists until the new one is complete.
  const uint64_t peak_bytes = used_bytes_ + estimate_disk_usage(text.size());
  if (quota_ && peak_bytes > *quota_) {
    fail(ErrorCode::limit_exceeded,
         "'{}' would take {}, and the quota is {}; raise --quota to continue", path_,
         format_bytes(peak_bytes), format_bytes(*quota_));
  }
  const uint64_t old_bytes = is_file(path) ? estimate_disk_usage(get_file_size(path)) : 0;
  write_file_atomically(path, text);
  used_bytes_ = peak_bytes - std::min(old_bytes, used_bytes_);
}

void CampaignDirectory::write_heartbeat(std::string_view text) const {
  write_file_atomically(get_path(kHeartbeatFile), text);
}

bool CampaignDirectory::has_finding(const std::string& name) const {
  return is_file(fmt::format("{}/{}", get_path(name), kFindingFile));
}

bool CampaignDirectory::write_finding(const std::string& name, FileContents files) {
  // The remainder of the quota is reserved for the record, which lists every finding.
  const uint64_t limit = quota_ ? *quota_ - std::max(kMinQuota / 2, *quota_ / 8) : UINT64_MAX;
  const std::string directory = get_path(name);
  const uint64_t other_bytes =
      used_bytes_ - std::min(estimate_tree_disk_usage(directory), used_bytes_);
  if (other_bytes + estimate_disk_usage(files) > limit) {
    std::erase_if(files, [](const auto& file) {
      return file.first != kCaseFile && file.first != kReportFile && file.first != kFindingFile;
    });
  }
  if (other_bytes + estimate_disk_usage(files) > limit) return is_directory(directory);
  if (used_bytes_ + estimate_disk_usage(files) > limit) remove_finding(name);
  write_finding_directory(directory, files);
  used_bytes_ = other_bytes + estimate_tree_disk_usage(directory);
  return true;
}

void CampaignDirectory::remove_finding(const std::string& name) {
  const std::string directory = get_path(name);
  used_bytes_ -= std::min(estimate_tree_disk_usage(directory), used_bytes_);
  for (const std::string_view file : {kFindingFile, kReportFile, kCaseFile, kOriginalFile}) {
    unlink(fmt::format("{}/{}", directory, file).c_str());
  }
  rmdir(directory.c_str());
  used_bytes_ += estimate_tree_disk_usage(directory);
}

bool CampaignDirectory::try_lock_byte(uint64_t offset) {
  if (!lock_file_) lock_file_.emplace(get_path(".lock"), O_WRONLY | O_CREAT);
  struct flock range{
      .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = static_cast<off_t>(offset), .l_len = 1};
  // Other errors are ignored, because some cluster file systems do not support locks.
  return fcntl(lock_file_->get_descriptor(), F_OFD_SETLK, &range) == 0 ||
         (errno != EAGAIN && errno != EACCES);
}

void CampaignDirectory::remove_temporary_files(const std::string& final_name) const {
  for (const std::string& name : list_directory(path_)) {
    if (is_numbered_name(name, final_name, ".draft")) unlink(get_path(name).c_str());
  }
}

}  // namespace temper::fuzz
