// Tests the protocol with the example target and edited copies of it.

#include "fuzz/targets/external_target.h"

#include <gmock/gmock.h>

#include "fuzz/case/case_file.h"
#include "fuzz/generate/generate.h"
#include "runtime/base/error_testing.h"
#include "runtime/base/file.h"

namespace temper::fuzz {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using Edits = std::vector<std::pair<std::string, std::string>>;

constexpr const char* kContract = R"("contract": {"reproducible": True})";
constexpr const char* kFeatures = R"("sequences"])";
constexpr const char* kRunStart = "    tensors: list[Tensor] = []";
constexpr const char* kOutput = R"("data": values.tobytes().hex())";

std::unique_ptr<Target> open_example(const Edits& edits = {}, Seconds timeout = Seconds{60}) {
  std::string text = read_file(TEMPER_EXAMPLE_TARGET);
  for (const auto& [from, to] : edits) text.replace(text.find(from), from.size(), to);
  return open_external_target("example", {"python3", "-c", text}, {timeout, kGiB});
}

std::unique_ptr<Target> open_example_with_statement(const std::string& statement,
                                                    Seconds timeout = Seconds{60}) {
  return open_example({{kRunStart, "    " + statement + '\n' + kRunStart}}, timeout);
}

Case make_case(const std::string& nodes, const std::string& extra_keys = "") {
  return parse_case(fmt::format(R"({{"format": 1, {} "nodes": [{}]}})", extra_keys, nodes));
}

Case make_dot_add_case(const std::string& extra_keys = "") {
  return make_case(R"({"id": "x", "op": "input", "shape": [3, 3]},
                    {"id": "product", "op": "dot", "in": ["x", "x"]},
                    {"id": "sum", "op": "add", "in": ["product", "x"], "repeat": 3})",
                   extra_keys);
}

TEST(ExternalTarget, TheExampleIsShortAndPassesItsGeneratedCases) {
  EXPECT_LT(std::ranges::count(read_file(TEMPER_EXAMPLE_TARGET), '\n'), 100);
  const auto target = open_example();
  GeneratorOptions options;
  target->restrict_generator(options);
  uint64_t checked_count = 0;
  for (uint64_t seed = 0; seed < 60; ++seed) {
    const Result result = target->run(generate_case(seed, options), {});
    if (result.message == "that would be slow in Python") continue;
    ASSERT_EQ(result.verdict, Verdict::pass) << seed << ": " << result.message;
    checked_count += result.checked_value_count;
  }
  EXPECT_GT(checked_count, 1000);
}

TEST(ExternalTarget, SendsOnlyValidSupportedGraphs) {
  const auto target = open_example_with_statement("sys.exit(9)");
  const std::string x = R"({"id": "x", "op": "input", "shape": [2]})";
  const std::pair<Case, const char*> unsupported_cases[] = {
      {make_case(R"({"id": "a", "op": "add", "in": ["a", "a"]})"), "only valid graphs"},
      {make_case(x + R"(, {"id": "y", "op": "silu", "in": ["x"]})"), "does not support silu"},
      {make_case(R"({"id": "x", "op": "input", "type": "f16", "shape": []})"), "support f16"},
      {make_case(R"({"id": "x", "op": "input", "shape": [1, 1, 1, 1, 1]})"), "rank 5"},
      {make_case(R"({"id": "x", "op": "input", "shape": [1000000000000]})"), "over 64.00 MiB"},
      {make_case(x + R"(, {"id": "y", "op": "add", "in": ["x", "x"], "repeat": 9000000})"), "over"},
      {Case{.model = ModelCase{}}, "model cases"},
      {make_case(x, R"("faults": {"launch": 0},)"), "faults"},
      {make_case(x, R"("expect": "limit_exceeded",)"), "expects an error"}};
  for (const auto& [test_case, reason] : unsupported_cases) {
    const Result result = target->run(test_case, {});
    EXPECT_EQ(result.verdict, Verdict::skipped);
    EXPECT_THAT(result.message, HasSubstr(reason));
  }
  EXPECT_EQ(target->run(make_case(x), {}).verdict, Verdict::crash);
}

TEST(ExternalTarget, NamesTheFirstWrongNode) {
  const Result result = open_example({{"range(left[0][-1])", "range(left[0][-1] - 1)"}})
                            ->run(make_dot_add_case(), {});
  EXPECT_EQ(result.verdict, Verdict::mismatch);
  EXPECT_EQ(result.node, "product");
  EXPECT_THAT(result.frames, ElementsAre("reference"));
}

TEST(ExternalTarget, OnlyErrorsAboveTheDeclaredToleranceAreFindings) {
  const auto get_verdict = [](const std::string& contract) {
    return open_example(
               {{"yield sum(", "yield 1.001 * sum("}, {kContract, R"("contract": )" + contract}})
        ->run(make_dot_add_case(), {})
        .verdict;
  };
  EXPECT_EQ(get_verdict(R"({"errors": {"dot": {"relative": 0.002}}})"), Verdict::pass);
  EXPECT_EQ(get_verdict(R"({"errors": {"dot": {"relative": 0.0005}}})"), Verdict::mismatch);
  EXPECT_EQ(get_verdict(R"({"errors": {"add": {"relative": 0.002}}})"), Verdict::mismatch);
}

TEST(ExternalTarget, Tf32NeedsTheCasesPermissionOrTheContract) {
  const Edits claim = {{kOutput, kOutput + std::string(R"(, "precision": "tf32")")}};
  const auto target = open_example(claim);
  EXPECT_THAT(target->run(make_dot_add_case(), {}).frames, ElementsAre("precision"));
  EXPECT_EQ(target->run(make_dot_add_case(R"("f32": "tf32",)"), {}).verdict, Verdict::pass);
  EXPECT_EQ(open_example({claim[0], {kContract, R"("contract": {"f32": "tf32"})"}})
                ->run(make_dot_add_case(), {})
                .verdict,
            Verdict::pass);
}

TEST(ExternalTarget, FiniteOnlyContractIgnoresInfinities) {
  const Case test_case = make_case(R"({"id": "x", "op": "input", "shape": [1], "values": ["inf"]},
                                  {"id": "y", "op": "add", "in": ["x", "x"]})");
  const Edits edit = {{"operator.add", "(lambda a, b: a + b + 0 * a)"}};
  EXPECT_THAT(open_example(edit)->run(test_case, {}).frames, ElementsAre("reference, not finite"));
  EXPECT_EQ(open_example({edit[0], {kContract, R"("contract": {"finite_only": True})"}})
                ->run(test_case, {})
                .verdict,
            Verdict::pass);
}

TEST(ExternalTarget, FindsMemoryThatIsReusedTooSoon) {
  const Edits reuse = {{"        if node.get(\"output\"):",
                        "        if node['in'] and not node.get('output'): values[0] = 7\n"
                        "        if node.get(\"output\"):"}};
  EXPECT_THAT(open_example(reuse)->run(make_dot_add_case(), {}).frames, ElementsAre("plain run"));
}

TEST(ExternalTarget, SingleNodesGetTheirInputsFromTheReference) {
  const Case test_case = make_case(R"({"id": "x", "op": "input", "shape": [2, 2]},
                                  {"id": "y", "op": "silu", "in": ["x"]},
                                  {"id": "z", "op": "dot", "in": ["y", "x"]})");
  const Result result = open_example({{kFeatures, R"("single_nodes"])"}})->run(test_case, {});
  EXPECT_EQ(result.verdict, Verdict::pass);
  EXPECT_EQ(result.checked_value_count, 4);
}

TEST(ExternalTarget, SaysThatACaseForGpusRanOnTheCpu) {
  const Result result = open_example()->run(make_dot_add_case(R"("rig": "sim:8.0",)"), {});
  EXPECT_EQ(result.verdict, Verdict::pass);
  EXPECT_THAT(result.message, HasSubstr("no GPU"));
}

TEST(ExternalTarget, EveryFailureModeYieldsAResult) {
  const std::tuple<const char*, Verdict, const char*> failure_modes[] = {
      {"print('/a/b.c:7: MY_ASSERT(n < 3) failed', file=sys.stderr); sys.exit(1)", Verdict::crash,
       "MY_ASSERT(n < 3) failed"},
      {"print('/a/b.c:7: table 5 is full', file=sys.stderr); return {'died': 6}", Verdict::crash,
       "b.c:7: table is full"},
      {"return {'error': 'out_of_memory', 'message': 'cannot allocate 9'}", Verdict::wrong_error,
       "cannot allocate"},
      {"return {'outputs': []}", Verdict::crash, "protocol"},
      {"return {'outputs': [{'node': 4, 'offset': 0}]}", Verdict::crash, "protocol"},
      {"return {'outputs': [{'node': 4, 'data': '00'}]}", Verdict::crash, "protocol"},
      {"return {'outputs': [{'node': 99, 'data': None}]}", Verdict::crash, "protocol"}};
  for (const auto& [statement, verdict, frame] : failure_modes) {
    const Result result = open_example_with_statement(statement)->run(make_dot_add_case(), {});
    EXPECT_EQ(result.verdict, verdict) << statement;
    EXPECT_THAT(result.frames, testing::Contains(frame)) << statement;
  }
  EXPECT_EQ(open_example_with_statement("return {'error': 'not_found'}")
                ->run(make_dot_add_case(), {})
                .skip_reason,
            SkipReason::devices_absent);
  EXPECT_EQ(
      open_example_with_statement("input()", Seconds{0.05})->run(make_dot_add_case(), {}).verdict,
      Verdict::hang);
}

TEST(ExternalTarget, AnInvalidDescriptionIsAUsageError) {
  const std::tuple<const char*, const char*, const char*> invalid_descriptions[] = {
      {R"("protocol": 1)", R"("protocol": 2)", "the only protocol"},
      {R"("reshape", "dot")", R"("matmul")", "ops[2]"},
      {kContract, R"("contract": {"errors": {"dot": {"relative": -1}}})", "from 0 up"},
      {"import math", "import no_such_module", "did not describe itself"}};
  for (const auto& [from, to, message] : invalid_descriptions) {
    const Edits edits = {{from, to}};
    EXPECT_THAT([&] { open_example(edits); }, FailsWith(ErrorCode::invalid_argument, message));
  }
}

// Exports `test_case` from a target whose reproducer text is the export request itself.
FileContents export_with_extension(const std::string& extension, const Case& test_case) {
  const auto target = open_example(
      {{"operator.add", "operator.sub"},
       {kFeatures, R"("export"])"},
       {"        print(",
        fmt::format("        if request['task'] == 'export':\n"
                    "            response = dict(extension='{}', text=line, command='go')\n"
                    "        print(",
                    extension)}});
  return target->export_failure(test_case, target->run(test_case, {}), {});
}

TEST(ExternalTarget, ExportsTheWrongValueAndNoneOfTheCasesText) {
  const Case test_case = make_case(
      R"({"id": "*/ evil", "op": "input", "shape": [2], "values": [0, 3]},
         {"id": "\n```\n# evil", "op": "add", "in": ["*/ evil", "*/ evil"]})",
      R"("about": "evil ````",)");
  const FileContents files = export_with_extension("txt", test_case);
  EXPECT_THAT(files.at("reproduce.txt"),
              HasSubstr(R"("check":{"node":1,"element":1,"lowest":"6","highest":"6"})"));
  EXPECT_THAT(files.at("reproduce.txt"), Not(HasSubstr("evil")));
  EXPECT_THAT(files.at("bug-report.md"), HasSubstr("\n````\nnode '"));
  EXPECT_THAT(files.at("bug-report.md"), HasSubstr("\n`````json\n"));

  EXPECT_THAT(export_with_extension("c/../../x", test_case),
              ElementsAre(testing::Key("bug-report.md"), testing::Key("export-failed.txt"),
                          testing::Key("inputs.bin")));
}

TEST(ExternalTarget, AReportHasItsInputsWithoutAReproducer) {
  const Case test_case = make_case(R"({"id": "x", "op": "input", "shape": [2], "values": [0.5, 3]},
                                      {"id": "y", "op": "input", "shape": [100, 2], "fill": "signs"},
                                      {"id": "z", "op": "add", "in": ["x", "y"]})");
  const auto target = open_example({{"operator.add", "operator.sub"}});
  const FileContents files = target->export_failure(test_case, target->run(test_case, {}), {});
  EXPECT_THAT(files.at("bug-report.md"), HasSubstr("at offset 0: [0.5, 3]\n"));
  EXPECT_THAT(files.at("bug-report.md"), HasSubstr("at offset 64\n"));
  EXPECT_EQ(files.at("inputs.bin").size(), 64 + 800);
  EXPECT_EQ(files.at("inputs.bin").substr(0, 4), std::string("\0\0\0\x3f", 4));
}

}  // namespace
}  // namespace temper::fuzz
