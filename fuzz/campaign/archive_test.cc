#include "fuzz/campaign/archive.h"

#include <gmock/gmock.h>

#include "fuzz/campaign/baseline.h"
#include "runtime/base/error_testing.h"
#include "runtime/base/file.h"

namespace temper::fuzz {
namespace {

using testing::ElementsAre;
using testing::Pair;

// A record in the first version of format 1. Later versions of Temper must still read it.
constexpr std::string_view kRecord =
    R"({"format":1,"settings":"stress fuzz","seed":"18446744073709551615","shard":[2,3],)"
    R"("commit":"abc","host":"node7","started":1800000000,"state":"running","resumes":1,"seconds":9.5,)"
    R"("findings":[{"name":"hang-0123abcd","verdict":"hang","message":"no answer",)"
    R"("replay":"temper fuzz","first_seconds":2,"hits":3,"settled":true}],"baseline":["leak-00000000"],)"
    R"("set_aside":["cuda:1"],"streams":[{"name":"dots on cpu","next":7,"unfinished":[4,6],)"
    R"("checks":0,"failed":3,"seconds":8}],"timeline":[[1,2],[9,5]],"counts":{"cases":5,"checked":2,)"
    R"("failed":3,"nodes":40,"sizes":[[8,2]],"kernels":[["dot_fma",2]],"coverage":{"cells":[)"
    R"({"kernel":"dot_fma","device":"sim:6.1","precision":"ieee","cases":2,"error_ratio":0.25,)"
    R"("first_seconds":1}],"errors":[{"kernel":"dot_fma","cases":[1,0,0,0,0,0,0,0,0,0,1,0,0]}]}},)"
    R"("time_limit":60})";

class ArchiveTest : public testing::Test {
 protected:
  std::string write_file(const std::string& name, std::string_view text) const {
    write_file_atomically(directory / name, text);
    return directory / name;
  }

  std::string write_modified_record(const std::string& name, std::string_view from,
                                    std::string_view to) const {
    std::string text(kRecord);
    return write_file(name, text.replace(text.find(from), from.size(), to));
  }

  Archive load_archive() const { return read_archive({&directory.get_path(), 1}); }

  TemporaryDirectory directory;
};

TEST_F(ArchiveTest, RecordRoundTrips) {
  const Record first = read_record(write_file("a.campaign", kRecord));
  const Record record = read_record(write_file("b.campaign", format_record(first)));
  EXPECT_EQ(format_record(record), format_record(first));
  EXPECT_EQ(record.summary.seed, UINT64_MAX);
  EXPECT_EQ(record.queues.at("dots on cpu").get_done_count(), 5);
  EXPECT_EQ(record.finding_records.at("hang-0123abcd").hit_count, 3);
  EXPECT_EQ(record.summary.coverage.cells.at({"dot_fma", "sim:6.1"}).error_ratio, 0.25);
  EXPECT_EQ(record.summary.get_median_node_count(), 8);
  EXPECT_EQ(record.time_limit, Seconds{60});
  EXPECT_THAT(record.shard, testing::FieldsAre(2, 3));
  EXPECT_THAT(record.quarantined_gpus, ElementsAre("cuda:1"));
}

TEST_F(ArchiveTest, RejectsNewerOrCorruptedRecord) {
  const auto make_reader = [&](std::string_view from, std::string_view to) {
    return [path = write_modified_record("bad.campaign", from, to)] { read_record(path); };
  };
  EXPECT_THAT(make_reader(R"("format":1)", R"("format":2)"),
              FailsWith(ErrorCode::invalid_argument, "in format 2"));
  EXPECT_THAT(make_reader("[4,6]", "[4,7]"),
              FailsWith(ErrorCode::invalid_argument, "unfinished[1]"));
  EXPECT_THAT(make_reader("[2,3]", "[2,0]"), FailsWith(ErrorCode::invalid_argument, "shard"));
  EXPECT_THAT(make_reader("60}", ""), FailsWith(ErrorCode::invalid_argument, "bad.campaign"));
}

TEST_F(ArchiveTest, DeduplicatesCopiesAndSumsDistinctCampaigns) {
  EXPECT_THAT([&] { load_archive(); }, FailsWith(ErrorCode::not_found, "no campaigns"));
  write_file("a.campaign", kRecord);
  write_modified_record("b.campaign", R"("seconds":9.5)", R"("seconds":3)");
  ASSERT_EQ(load_archive().records.size(), 1);
  EXPECT_EQ(load_archive().records[0].summary.elapsed, Seconds{9.5});
  write_modified_record("c.campaign", "node7", "node8");
  EXPECT_EQ(load_archive().findings.at("hang-0123abcd").hit_count, 6);
}

TEST_F(ArchiveTest, SelectsSmallestCopyOfFindingAndUpdatesItsReplayPath) {
  Finding finding{
      .path = "old location/case.json", .limits = {Seconds{5}, kGiB}, .name = "hang-0123abcd"};
  finding.reduced.result.verdict = Verdict::hang;
  for (const size_t node_count : {3, 1, 2}) {
    finding.reduced.test_case.graphs[0].nodes.resize(node_count);
    write_finding_directory(directory / std::to_string(node_count % 3),
                            format_finding_files(finding));
  }
  const Archive merged = load_archive();
  ASSERT_EQ(merged.findings.size(), 1);
  EXPECT_EQ(merged.findings.begin()->second.replay_command,
            fmt::format("temper replay {}/1/case.json --timeout 5s", directory.get_path()));
}

TEST_F(ArchiveTest, BaselineAcceptsBomCrlfAndComments) {
  const std::string path = write_file("known.txt",
                                      "\xEF\xBB\xBF# Ours\r\n\r\n  hang-0123abcd\tsee the bug\r\n"
                                      "wrong_error-out_of_memory-3fa2c1d0# old");
  EXPECT_THAT(classify_findings({"hang-0123abcd", "leak-00000000"}, read_baseline(path).names, {}),
              ElementsAre(Pair("hang-0123abcd", BaselineStatus::known),
                          Pair("leak-00000000", BaselineStatus::is_new),
                          Pair("wrong_error-out_of_memory-3fa2c1d0", BaselineStatus::unchecked)));
  for (const char* line : {"hang-0123abc", "hung-0123abcd", "{\"format\": 1}", "hang"}) {
    EXPECT_THAT([&] { read_baseline(write_file("bad.txt", fmt::format("\n{}\n", line))); },
                FailsWith(ErrorCode::invalid_argument, "bad.txt:2:"));
  }
}

TEST(Coverage, KeepsTheFamiliesOfAKernelNameApart) {
  Coverage coverage;
  for (const char* family : {"rope", "gather", "rope"}) {
    coverage.record_kernel_use({"portable", "8.6", Precision::ieee, 0, family}, RigKind::simulated,
                               {});
  }
  EXPECT_EQ(coverage.cells.at({"portable", "sim:8.6", Precision::ieee, "rope"}).case_count, 2);
  EXPECT_THAT(to_json(coverage).get_text(), testing::HasSubstr(R"("family":"gather")"));
}

TEST(Coverage, GroupsFictionalGpusAndBinsErrorsByPowersOfTwo) {
  Coverage coverage;
  coverage.record_kernel_use({"k", "13.0", Precision::ieee, 0}, RigKind::simulated, Seconds{2});
  coverage.record_kernel_use({"k", "77.7", Precision::ieee, 0.5}, RigKind::simulated, Seconds{3});
  coverage.record_kernel_use({"k", "13.0", Precision::ieee, 0.51}, RigKind::cuda, {});
  coverage.record_kernel_use({"k", "8.6", Precision::tf32, 1e-30}, RigKind::simulated, {});
  EXPECT_THAT(coverage.cells.at({"k", kFictionalDevice}), testing::FieldsAre(2, 0.5, Seconds{2}));
  EXPECT_TRUE(coverage.cells.contains({"k", "cuda:13.0"}));
  EXPECT_TRUE(coverage.cells.contains({"k", "sim:8.6", Precision::tf32}));
  EXPECT_THAT(coverage.errors_by_kernel.at("k"),
              ElementsAre(1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1));
}

}  // namespace
}  // namespace temper::fuzz
