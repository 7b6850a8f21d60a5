// Fuzzes case execution, and the parsers of cases and of `--rig`. A `graph` input is a case file,
// so `temper replay` and `temper reduce` read its artifacts unchanged.

#include <bit>

#include "fuzz/case/case_file.h"
#include "fuzz/check/check.h"
#include "fuzz/generate/generate.h"
#include "fuzz/generate/mutate.h"
#include "fuzz/generate/rigs.h"
#include "fuzz/libfuzzer/expected_errors.h"
#include "runtime/base/file.h"

namespace temper::fuzz {
namespace {

std::optional<Case> try_parse_case(std::string_view text) {
  std::optional<Case> test_case;
  run_allowing_rejection([&] { test_case = parse_case(text); });
  return test_case;
}

std::string make_case_seed(Random& random) {
  for (;;) {
    const Profile profile = random.choose(get_profiles());
    if (profile.huge_graph_probability == 1) continue;
    const Case test_case = generate_case(random.next(), {profile});
    if (is_affordable(test_case)) return format_case(test_case);
  }
}

std::string mutate_case_text(Random& random, std::string_view text) {
  std::optional<Case> test_case = try_parse_case(text);
  if (!test_case) return make_case_seed(random);
  mutate_case(random, *test_case);
  return format_case(*test_case);
}

InputResult run_case(std::string_view text) {
  const std::optional<Case> test_case = try_parse_case(text);
  if (!test_case || !is_affordable(*test_case)) return {};
  // Dumping waits for the disk, so only some inputs are dumped.
  std::optional<TemporaryDirectory> dump_directory;
  if (text.size() % 32 == 0) dump_directory.emplace();
  const Result result =
      check_case(*test_case, {.dump_directory = dump_directory ? dump_directory->get_path() : ""});
  if (result.is_finding()) throw std::logic_error(to_json(result).get_text());

  // One feature per combination of kernel, major capability, precision and size class.
  InputResult input_result{.is_accepted = true};
  const uint64_t size_class = std::bit_width(result.checked_value_count) / 3;
  for (const auto& use : result.uses) {
    const std::string major = use.capability.substr(0, use.capability.find('.'));
    input_result.features.push_back(
        Random(size_class, fmt::format("{} {} {}", use.kernel, major, get_name(use.precision)))
            .next());
  }
  return input_result;
}

InputResult parse_and_write_case(std::string_view text) {
  const std::optional<Case> test_case = try_parse_case(text);
  if (!test_case) return {};
  const std::string written = format_case(*test_case);
  check_invariant(format_case(parse_case(written)) == written,
                  "a written case reads back the same");
  return {.is_accepted = true};
}

std::string make_rig_seed(Random& random) {
  if (random.next_bool(0.3)) return random.next_bool(0.5) ? "cuda:0/7.5,4x1@2GiB" : "auto";
  return to_string(draw_simulated_rig(random, Features()));
}

InputResult parse_and_write_rig(std::string_view text) {
  RigSpec spec;
  InputResult input_result = run_allowing_rejection([&] { spec = parse_rig(text); });
  check_invariant(parse_rig(to_string(spec)) == spec, "a written rig reads back the same");
  return input_result;
}

}  // namespace

const InputKind kGraphInput{"graph", make_case_seed, run_case, mutate_case_text};
const InputKind kCaseInput{"case", make_case_seed, parse_and_write_case};
const InputKind kRigInput{"rig", make_rig_seed, parse_and_write_rig};

}  // namespace temper::fuzz
