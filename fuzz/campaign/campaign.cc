#include "fuzz/campaign/campaign.h"

#include <charconv>
#include <filesystem>

#include "runtime/base/random.h"

namespace temper::fuzz {
namespace {

constexpr uint64_t kMaxShardCount = 1'000'000;

std::optional<uint64_t> parse_count(std::string_view text) {
  uint64_t count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return count;
}

std::string resolve_directory(const std::string& path) {
  std::error_code ignored;
  return (std::filesystem::weakly_canonical(std::filesystem::absolute(path), ignored) / "")
      .string();
}

}  // namespace

Shard parse_shard(std::string_view text) {
  const size_t slash = text.find('/');
  const std::optional<uint64_t> index = parse_count(text.substr(0, slash));
  const std::optional<uint64_t> count =
      slash == std::string_view::npos ? std::nullopt : parse_count(text.substr(slash + 1));
  if (!index || !count || *count == 0 || *count > kMaxShardCount || *index > *count) {
    fail(ErrorCode::invalid_argument,
         "--shard is '{}'; use I/N, with I from 1 to N or from 0 to N - 1, and N up to {}", text,
         kMaxShardCount);
  }
  return {*index, *count};
}

void load_baseline(const std::string& path, Campaign& campaign) {
  if (resolve_directory(campaign.output_directory).starts_with(resolve_directory(path))) {
    fail(
        ErrorCode::invalid_argument,
        "the baseline '{}' contains this campaign's own output directory; pass another --out, or a "
        "list from `temper report DIR -o FILE.txt`",
        path);
  }
  campaign.baseline = read_baseline(path);
}

std::string format_command(const Campaign& campaign) {
  std::string text = campaign.kind == CampaignKind::fuzz ? "fuzz" : "stress";
  if (campaign.kind == CampaignKind::stress && !campaign.profiles.empty()) {
    text.append(" ").append(kFuzzSuite);
  }
  for (const CampaignSuite& suite : campaign.suites) text.append(" ").append(suite.name);
  if (campaign.profiles.size() < get_profiles().size()) {
    for (const Profile& profile : campaign.profiles)
      text.append(" --profile ").append(profile.name);
  }
  text += format_flags(campaign.target, campaign.overrides);
  if (campaign.quick) text += " --quick";
  const auto [index, count] = campaign.shard;
  return count > 1 ? fmt::format("{} --shard {}/{}", text, index, count) : text;
}

std::string format_flags(const std::string& target, const Overrides& overrides) {
  const auto& [rig, thread_count, f32_default] = overrides;
  std::string flags = format_target_flag(target);
  if (rig) flags += " --rig " + quote_for_shell(to_string(*rig));
  if (thread_count) flags += fmt::format(" --threads {}", *thread_count);
  if (f32_default) flags += fmt::format(" --f32 {}", get_name(*f32_default));
  return flags;
}

Result run_with_overrides(Target& target, Case& test_case, const Overrides& overrides,
                          const std::stop_token& stop) {
  overrides.apply_to(test_case);
  Result result = target.run(test_case, stop);
  if (overrides.rig && result.skip_reason == SkipReason::devices_absent) {
    fail(ErrorCode::not_found, "{}", result.message);
  }
  return result;
}

Finding make_unreduced_finding(const Campaign& campaign, const Case& test_case,
                               const Result& failure, Seconds found_after) {
  return {.original = test_case,
          .reduced = {test_case, failure},
          .found_after = found_after,
          .limits = campaign.limits,
          .target = campaign.target};
}

Case CaseSequence::generate_case_at(uint64_t case_index) const {
  GeneratorOptions options = generator;
  if (overrides.rig) options.rig = overrides.rig;
  Case test_case = generate_case(Random(seed, case_index).next(), options);
  // Store the precision, so that a finding replays under a different environment.
  if (!test_case.f32_default) test_case.f32_default = read_default_precision();
  overrides.apply_to(test_case);
  return test_case;
}

std::string CaseSequence::format_command(const std::string& target, uint64_t case_index) const {
  return fmt::format("temper fuzz --profile {}{} --seed {} --cases {}", generator.profile.name,
                     format_flags(target, overrides), seed, case_index + 1);
}

}  // namespace temper::fuzz
