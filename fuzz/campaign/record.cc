#include "fuzz/campaign/record.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <ctime>

#include "runtime/base/file.h"
#include "runtime/base/random.h"

namespace temper::fuzz {
namespace {

// The finding's directory has the full message.
constexpr size_t kMaxMessageLength = 500;

Seconds read_seconds(const JsonValue& value) {
  if (value.get_number() < 0 || !std::isfinite(value.get_number()))
    value.throw_expected("a number of seconds");
  return Seconds{value.get_number()};
}

// The seed is stored as a string, because most JSON readers round 64-bit integers.
uint64_t read_seed(const JsonValue& value) {
  const std::string text = value.get_string();
  uint64_t seed = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), seed);
  if (error != std::errc() || end != text.data() + text.size()) value.throw_expected("a seed");
  return seed;
}

std::set<std::string> read_names(const JsonValue& value) {
  const std::vector<std::string> names = value.get_strings();
  return {names.begin(), names.end()};
}

Record::TimelineSample read_timeline_sample(const JsonValue& value) {
  const std::vector<JsonValue> pair = value.get_items();
  if (pair.size() != 2) value.throw_expected("seconds and cases");
  return {read_seconds(pair[0]), pair[1].get_unsigned()};
}

Shard read_shard(const JsonValue& value) {
  const std::vector<uint64_t> pair = value.get_list(&JsonValue::get_unsigned);
  if (pair.size() != 2 || pair[1] == 0) value.throw_expected("an index and a count");
  return {pair[0], pair[1]};
}

TargetRecord read_target(const JsonValue& value) {
  JsonObject object(value);
  return {object.require("name").get_string(), object.require("version").get_string(),
          object.require("content_hash").get_string(), object.require("ops").get_strings(),
          object.require("types").get_strings()};
}

void read_finding_record(JsonObject object, Record& record) {
  record.finding_records[object.require("name").get_string()] = {
      object.require("verdict").get_enum(Verdict::skipped),
      object.require("message").get_string(),
      object.require("replay").get_string(),
      read_seconds(object.require("first_seconds")),
      object.require("hits").get_unsigned(),
      object.require("settled").get_boolean()};
}

void read_work_queue(JsonObject object, Record& record) {
  WorkQueue& queue = record.queues[object.require("name").get_string()];
  queue.next_index = object.require("next").get_unsigned();
  for (const JsonValue& index : object.require("unfinished").get_items()) {
    if (index.get_unsigned() >= queue.next_index) index.throw_expected("a number below \"next\"");
    queue.unfinished.insert(index.get_unsigned());
  }
  queue.check_count = object.require("checks").get_unsigned();
  queue.failure_count = object.require("failed").get_unsigned();
  queue.time = read_seconds(object.require("seconds"));
}

}  // namespace

TargetRecord make_target_record(const TargetInfo& info) {
  TargetRecord target{info.name, info.version, info.content_hash};
  for (const Op op : info.ops) {
    // A leaf computes nothing, so there is nothing to check.
    if (get_definition(op).kind != OpKind::leaf) target.ops.emplace_back(get_name(op));
  }
  for (const ElementType type : info.types) target.types.emplace_back(get_name(type));
  return target;
}

std::string describe_target(const TargetRecord& target) {
  return fmt::format("{} {} (content {})", target.name, target.version,
                     target.content_hash.substr(0, 8));
}

JsonObjectText to_json(const TargetRecord& target) {
  return {{"name", target.name},
          {"version", target.version},
          {"content_hash", target.content_hash},
          {"ops", JsonText::make_array(target.ops)},
          {"types", JsonText::make_array(target.types)}};
}

Record Record::create(std::string settings, uint64_t seed) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return {.settings = std::move(settings),
          .commit = get_build_commit(),
          .host = host.data(),
          .start_time = std::time(nullptr),
          .summary = {.seed = seed}};
}

std::string Record::get_id_prefix() const {
  return fmt::format(
      "{}-{:08x}-", settings.substr(0, settings.find(' ')),
      Random(0, settings + commit + target.version + target.content_hash).next() >> 32);
}

void Record::set_elapsed(Seconds elapsed) {
  summary.elapsed = elapsed;
  const Seconds last = timeline.empty() ? Seconds{0} : timeline.back().elapsed;
  if (elapsed - last >= std::max(Seconds{0.5}, elapsed / 50)) {
    timeline.push_back({elapsed, summary.case_count});
  }
}

FindingRecord& Record::get_or_add_finding(const Finding& finding) {
  const Result& result = finding.reduced.result;
  const FindingRecord first{result.verdict, result.message.substr(0, kMaxMessageLength),
                            finding.campaign_command, finding.found_after};
  FindingRecord& finding_record = finding_records.try_emplace(finding.name, first).first->second;
  summary.finding_count = finding_records.size();
  return finding_record;
}

std::string_view get_name(Record::State state) {
  switch (state) {
    case Record::State::running: return "running";
    case Record::State::interrupted: return "interrupted";
    case Record::State::finished: break;
  }
  return "finished";
}

std::string get_record_path(const std::string& directory, const Record& record) {
  return fmt::format("{}/{}{}", directory, record.get_id(), kRecordExtension);
}

JsonText format_timeline(const Record& record) {
  std::vector<JsonText> timeline;
  timeline.reserve(record.timeline.size());
  for (const auto& [elapsed, case_count] : record.timeline) {
    timeline.push_back(JsonText::make_array({static_cast<float>(elapsed.count()), case_count}));
  }
  return JsonText::make_array(timeline);
}

std::string format_record(const Record& record) {
  std::vector<JsonObjectText> finding_records;
  finding_records.reserve(record.finding_records.size());
  for (const auto& [name, finding_record] : record.finding_records) {
    finding_records.push_back({{"name", name},
                               {"verdict", get_name(finding_record.verdict)},
                               {"message", finding_record.message},
                               {"replay", finding_record.replay_command},
                               {"first_seconds", finding_record.first_seen.count()},
                               {"hits", finding_record.hit_count},
                               {"settled", finding_record.is_reduced}});
  }
  std::vector<JsonObjectText> queues;
  queues.reserve(record.queues.size());
  for (const auto& [name, queue] : record.queues) {
    queues.push_back({{"name", name},
                      {"next", queue.next_index},
                      {"unfinished", JsonText::make_array(queue.unfinished)},
                      {"checks", queue.check_count},
                      {"failed", queue.failure_count},
                      {"seconds", queue.time.count()}});
  }
  JsonObjectText object{{"format", kRecordFormat},
                        {"settings", record.settings},
                        {"seed", std::to_string(record.summary.seed)},
                        {"shard", JsonText::make_array({record.shard.index, record.shard.count})},
                        {"commit", record.commit},
                        {"target", to_json(record.target)},
                        {"min_checked", record.min_checked_count},
                        {"required_suites", JsonText::make_array(record.required_suites)},
                        {"host", record.host},
                        {"started", record.start_time},
                        {"state", get_name(record.state)},
                        {"resumes", record.resume_count},
                        {"seconds", record.summary.elapsed.count()},
                        {"findings", JsonText::make_array(finding_records)},
                        {"baseline", JsonText::make_array(record.baseline)},
                        {"fixed", JsonText::make_array(record.fixed_findings)},
                        {"changed", JsonText::make_array(record.changed_findings)},
                        {"set_aside", JsonText::make_array(record.quarantined_gpus)},
                        {"streams", JsonText::make_array(queues)},
                        {"timeline", format_timeline(record)},
                        {"counts", format_counts(record.summary)}};
  if (record.time_limit) object.add_member("time_limit", record.time_limit->count());
  if (record.case_limit) object.add_member("case_limit", *record.case_limit);
  return object.get_text() + '\n';
}

Record read_record(const std::string& path) {
  Record record;
  read_document(read_file(path, JsonDocument::kMaxBytes), path, [&](JsonObject& object) {
    const JsonValue format = object.require("format");
    if (format.get_unsigned() != kRecordFormat) {
      format.throw_invalid(
          fmt::format("the campaign is in format {}, and this Temper reads format {}",
                      format.get_unsigned(), kRecordFormat));
    }
    record.summary = read_counts(object.require("counts"));
    record.summary.seed = read_seed(object.require("seed"));
    record.summary.elapsed = read_seconds(object.require("seconds"));
    record.settings = object.require("settings").get_string();
    object.read("shard", record.shard, read_shard);
    record.commit = object.require("commit").get_string();
    object.read("target", record.target, read_target);
    object.read("min_checked", record.min_checked_count, &JsonValue::get_unsigned);
    object.read("required_suites", record.required_suites, read_names);
    record.host = object.require("host").get_string();
    record.start_time = object.require("started").get_integer();
    record.state = object.require("state").get_enum(Record::State::finished);
    record.resume_count = object.require("resumes").get_unsigned();
    object.read("time_limit", record.time_limit, read_seconds);
    object.read("case_limit", record.case_limit, &JsonValue::get_unsigned);
    record.timeline = object.require("timeline").get_list(read_timeline_sample);
    record.baseline = read_names(object.require("baseline"));
    object.read("fixed", record.fixed_findings, read_names);
    object.read("changed", record.changed_findings, read_names);
    record.quarantined_gpus = read_names(object.require("set_aside"));
    for (const JsonValue& item : object.require("findings").get_items()) {
      read_finding_record(JsonObject(item), record);
    }
    for (const JsonValue& item : object.require("streams").get_items()) {
      read_work_queue(JsonObject(item), record);
    }
  });
  record.summary.finding_count = record.finding_records.size();
  return record;
}

}  // namespace temper::fuzz
