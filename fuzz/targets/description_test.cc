#include "fuzz/targets/description.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <set>

#include "fuzz/case/case_file.h"
#include "fuzz/generate/support.h"
#include "fuzz/targets/mock_target_testing.h"
#include "fuzz/targets/request.h"
#include "runtime/base/error_testing.h"

namespace temper::fuzz {
namespace {

Description make_description(const std::string& keys) {
  return parse_description(R"({"protocol": 1, "name": "x", "version": "1", )" + keys + "}");
}

// Returns a JSON list of a random subset of `names`.
std::string draw_name_list(Random& random, std::vector<std::string_view> names) {
  const double probability = random.next_unit();
  std::erase_if(names, [&](std::string_view) { return random.next_bool(probability); });
  return names.empty() ? "[]" : fmt::format(R"(["{}"])", fmt::join(names, R"(", ")"));
}

// Returns a random description whose ops can all be generated.
Description draw_description(Random& random) {
  std::vector<std::string_view> ops;
  for (const Op op : Features().list_ops()) ops.push_back(get_name(op));
  for (;;) {
    std::string keys = R"("ops": )" + draw_name_list(random, ops);
    keys += R"(, "types": )" +
            draw_name_list(random, {"f16", "bf16", "i32", "q4_0", "q8_0", "q8_activation"});
    keys += R"(, "features": )" + draw_name_list(random, {"empty_extents", "wild_indices",
                                                          "sequences", "cards", "single_nodes"});
    keys += fmt::format(R"(, "max_rank": {})", random.next_in_range(2, 6));
    Description description = make_description(keys);
    Features& features = description.supported;
    for (const Op op : features.list_ops()) {
      if (!can_generate(features, op)) features.disable(op);
    }
    if (can_generate_any_op(features)) return description;
  }
}

TEST(Description, GeneratedCasesAreSupportedAndCoverEveryDeclaredOp) {
  Random random(1);
  for (int round = 0; round < 30; ++round) {
    const Description description = draw_description(random);
    GeneratorOptions options;
    description.restrict_generator(options);
    std::set<Op> missing_ops;
    for (const Op op : description.supported.list_ops()) {
      if (get_definition(op).kind != OpKind::leaf) missing_ops.insert(op);
    }
    for (int index = 0; index < 100 || (!missing_ops.empty() && index < 1000); ++index) {
      const Case test_case = generate_case(random.next(), options);
      try {
        const Request request(test_case, description, 16 * kGiB);
        ASSERT_FALSE(std::ranges::all_of(request.get_steps(), &Step::is_leaf));
        for (const Step& step : request.get_steps()) missing_ops.erase(step.op);
      } catch (const Error& error) {
        FAIL() << error.what() << '\n' << format_case(test_case);
      }
    }
    EXPECT_THAT(missing_ops, testing::IsEmpty());
  }
}

TEST(Description, OpsThatCannotBeGeneratedAreNamed) {
  const std::pair<const char*, const char*> descriptions[] = {
      {R"("ops": ["add", "linear"])", "'linear' requires the op 'weights'"},
      {R"("ops": ["cache_write"])", "'cache_write' requires the op 'state' and the type 'i32'"},
      {R"("ops": ["rope"], "max_rank": 2)", "'rope' requires a max_rank of 3"},
      {R"("ops": ["state"])", "only leaves"}};
  for (const auto& [keys, message] : descriptions) {
    const Description description = make_description(std::string(R"("types": [], )") + keys);
    GeneratorOptions options;
    EXPECT_THAT([&] { description.restrict_generator(options); },
                FailsWith(ErrorCode::unsupported, message));
  }
}

TEST(Description, ProfilesThatATargetCannotRunAreExplained) {
  const Description description = make_description(R"("ops": ["add"], "types": [])");
  std::set<std::string_view> supported_names;
  for (const Profile& profile : get_profiles()) {
    GeneratorOptions options{profile};
    EXPECT_EQ(explain_unsupported_profile(options), std::nullopt);
    description.restrict_generator(options);
    if (!explain_unsupported_profile(options)) supported_names.insert(profile.name);
  }
  EXPECT_THAT(supported_names, testing::ElementsAre("fusion", "mixed", "production"));
}

TEST(Description, OutOfRangeIndicesAreSentOnlyIfDeclared) {
  const auto make_case = [](const char* table, const char* range) {
    return parse_case(fmt::format(R"({{"format": 1, "nodes": [
        {{"id": "queries", "op": "input", "shape": [1, 1, 2]}},
        {{"id": "cache", "op": "input", "shape": [2, 1, 4, 2]}},
        {{"id": "tables", "op": "input", "type": "i32", "shape": [1, 1], "values": [{}]}},
        {{"id": "flat", "op": "input", "type": "i32", "shape": [3], "values": [{}]}},
        {{"id": "ranges", "op": "reshape", "in": ["flat"], "shape": [1, 3]}},
        {{"id": "y", "op": "attention", "in": ["queries", "cache", "cache", "tables", "ranges"]}}]}})",
                                  table, range));
  };
  const std::string keys = R"("ops": ["attention", "reshape"], "types": ["i32"])";
  const Description strict = make_description(keys);
  const Description tolerant = make_description(keys + R"(, "features": ["wild_indices"])");
  EXPECT_NO_THROW(Request(make_case("1", "0, 0, 4"), strict, kGiB));
  for (const Case& test_case : {make_case("2", "0, 0, 4"), make_case("0", "1, 0, 4"),
                                make_case("0", "0, -1, 4"), make_case("0", "0, 0, 5")}) {
    EXPECT_THAT([&] { Request(test_case, strict, kGiB); },
                FailsWith(ErrorCode::unsupported, "out-of-range indices"));
    EXPECT_NO_THROW(Request(test_case, tolerant, kGiB));
  }
}

TEST(TargetInfo, TheContentHashCoversScriptsModulesAndDeclaredFiles) {
  const TemporaryDirectory directory;
  write_file_atomically(directory / "wrapper.sh", "python3 -B '" + directory / "main.py" + "'");
  write_file_atomically(directory / "main.py",
                        "import helper\ninput()\nprint(helper.TEXT)\ninput()");
  write_file_atomically(
      directory / "helper.py",
      R"(TEXT = '{"protocol": 1, "name": "mine", "version": "2", "ops": ["add"], "types": [], )"
      R"("files": [")" +
          directory / "kernels.bin" + R"("]}')");
  write_file_atomically(directory / "kernels.bin", "");
  const auto get_info = [&] {
    return open_external_target("mine",
                                {"env", "PYTHONUNBUFFERED=1", "sh", directory / "wrapper.sh"},
                                {Seconds{60}, kGiB})
        ->get_info();
  };
  const TargetInfo info = get_info();
  EXPECT_EQ(info.name + ' ' + info.version, "mine 2");
  EXPECT_THAT(info.ops, testing::ElementsAre(Op::input, Op::add));
  std::set<std::string> hashes = {info.content_hash};
  EXPECT_EQ(get_info().content_hash, info.content_hash);
  for (const char* name : {"wrapper.sh", "main.py", "helper.py", "kernels.bin"}) {
    write_file_atomically(directory / name, read_file(directory / name) + "\n# Changed.\n");
    EXPECT_TRUE(hashes.insert(get_info().content_hash).second) << name;
  }
}

}  // namespace
}  // namespace temper::fuzz
