#include "fuzz/campaign/archive.h"

#include <algorithm>
#include <tuple>

#include "fuzz/campaign/file_tree.h"
#include "runtime/base/file.h"

namespace temper::fuzz {
namespace {

// The start time, the host and the id. Records with one key are copies of one campaign.
using RecordKey = std::tuple<int64_t, std::string, std::string>;

ArchivedFinding read_finding(const std::string& path) {
  const std::string text = read_file(path, JsonDocument::kMaxBytes);
  ArchivedFinding archived{parse_finding(text, path)};
  read_document(text, path, [&](JsonObject& object) {
    archived.replay_command = object.require("replay").get_string();
    object.read("rig", archived.rig, &JsonValue::get_string);
    object.read("original_listed_nodes", archived.original_case_node_count,
                &JsonValue::get_unsigned);
    object.read("listed_nodes", archived.case_node_count, &JsonValue::get_unsigned);
  });
  Finding& finding = archived.finding;
  if (!finding.has_case) return archived;

  // The directory may have been moved since it was written.
  const std::string old_prefix = format_replay_command(finding.path);
  finding.path = path.substr(0, path.size() - kFindingFile.size()).append(kCaseFile);
  finding.has_case = is_file(finding.path);
  if (archived.replay_command.starts_with(old_prefix)) {
    archived.replay_command.replace(0, old_prefix.size(), format_replay_command(finding.path));
  }
  return archived;
}

void add_finding(ArchivedFinding archived, Archive& archive) {
  const auto [entry, is_first] = archive.findings.try_emplace(archived.finding.name, archived);
  if (is_first) return;
  ArchivedFinding& smallest = entry->second;
  const Seconds found_after = std::min(archived.finding.found_after, smallest.finding.found_after);
  if (archived.case_node_count < smallest.case_node_count) smallest = std::move(archived);
  smallest.finding.found_after = found_after;
}

void add_record(Record record, std::map<RecordKey, Record>& records) {
  Record& latest = records[{record.start_time, record.host, record.get_id()}];
  if (record.summary.elapsed >= latest.summary.elapsed) latest = std::move(record);
}

void add_finding_records(const Record& record, Archive& archive) {
  for (const auto& [name, finding_record] : record.finding_records) {
    const auto [entry, has_no_directory] = archive.findings.try_emplace(name);
    ArchivedFinding& archived = entry->second;
    Finding& finding = archived.finding;
    if (has_no_directory) {
      finding = {.found_after = finding_record.first_seen,
                 .target_name = record.target.name,
                 .target_version = record.target.version,
                 .has_case = false,
                 .name = name,
                 .commit = record.commit};
      finding.reduced.result.verdict = finding_record.verdict;
      finding.reduced.result.message = finding_record.message;
      archived.replay_command = finding_record.replay_command;
    }
    archived.hit_count += finding_record.hit_count;
    finding.found_after = std::min(finding.found_after, finding_record.first_seen);
    ++archived.campaign_count;
  }
}

// Returns false if `path` is neither a record nor a finding.
bool try_add_file(const std::string& path, Archive& archive, std::map<RecordKey, Record>& records) {
  try {
    if (path.ends_with(kRecordExtension)) {
      add_record(read_record(path), records);
    } else if (get_file_name(path) == kFindingFile) {
      add_finding(read_finding(path), archive);
    } else {
      return false;
    }
  } catch (const Error& error) {
    const std::string message = error.what();
    const bool names_file = message.find(path) != std::string::npos;
    archive.errors.push_back(names_file ? message : fmt::format("{}: {}", path, message));
  }
  return true;
}

}  // namespace

Archive read_archive(std::span<const std::string> directories) {
  Archive archive;
  std::map<RecordKey, Record> records;
  for (const std::string& directory : directories) {
    bool is_empty = true;
    for (const std::string& path : list_files_recursively(directory)) {
      if (try_add_file(path, archive, records)) is_empty = false;
    }
    if (is_empty) {
      fail(ErrorCode::not_found,
           "the directory '{}' has no campaigns or findings; pass the --out of `stress` or `fuzz`",
           directory);
    }
  }
  for (auto& [key, record] : records) {
    add_finding_records(record, archive);
    archive.records.push_back(std::move(record));
  }
  // A finding that was saved just before a kill, or only replayed, has no recorded hit.
  for (auto& [name, archived] : archive.findings) {
    archived.hit_count = std::max<uint64_t>(archived.hit_count, 1);
  }
  return archive;
}

}  // namespace temper::fuzz
