#include "fuzz/triage/triage.h"

#include <gtest/gtest.h>

#include "fuzz/check/check.h"

namespace temper::fuzz {
namespace {

TriageMatch expect_case_runs_on_gpus(const std::string& log) {
  TriageMatch match = triage_log(log).match.value();
  const Result result = check_case(match.test_case);
  EXPECT_EQ(result.verdict, Verdict::pass) << log << ": " << result.message;
  EXPECT_GT(result.gpu_node_count, 0) << log;
  return match;
}

TEST(Triage, EveryExactSignatureGivesACaseThatRunsOnItsGpus) {
  for (const char* log : {"hash_set.size >=", "out of free blocks", "GGML_SCHED_MAX_SPLIT_INPUTS",
                          "GGML_SCHED_MAX_BACKENDS", "computeCapability not supported",
                          "idx < size()", "no device code compatible"}) {
    EXPECT_TRUE(expect_case_runs_on_gpus(log).is_exact) << log;
  }
  EXPECT_EQ(triage_log("hash_set.size >=").match->test_case.get_node_count(), 8240);
}

TEST(Triage, EveryFamilyGivesACaseThatRunsOnItsGpus) {
  const std::pair<const char*, const char*> logs[] = {
      {"CUDA error: an illegal memory access was encountered", "illegal access"},
      {"misaligned address", "illegal access"},
      {"cmake -DGGML_SCHED_MAX_BACKENDS=48 -DGGML_SCHED_MAX_SPLIT_INPUTS=64\nillegal address",
       "illegal access"},
      {"invalid configuration argument", "launch limits"},
      {"out of resource: shared memory, Required: 70000", "shared memory"},
      {"CUBLAS_STATUS_NOT_SUPPORTED with m 9 n 5 k 70", "cuBLAS status"},
      {"Assertion `srcIndex < srcSelectDimSize` failed", "index assertion"},
      {"Layout.cpp:4: void mlir::triton::f(): Assertion `rank == 2' failed.", "compiler assertion"},
      {"cudaMalloc failed: out of memory\nlater: an illegal memory access", "out of memory"},
      {"no kernel image is available", "missing kernel"},
      {"SIGSEGV in libtriton.so", "other crash"},
      {"sum.cu:9: GGML_ASSERT(count > 0) failed", "library assertion"}};
  for (const auto& [log, family] : logs) {
    const TriageMatch match = expect_case_runs_on_gpus(log);
    EXPECT_FALSE(match.is_exact) << log;
    EXPECT_EQ(match.family, family) << log;
  }
}

TEST(Triage, TheCaseHasTheOpOfTheLog) {
  const std::pair<std::string, std::string> names[] = {{"MUL_MAT", "linear"},
                                                       {"MUL_MAT_ID", "indexed_linear"},
                                                       {"FLASH_ATTN_EXT", "attention"},
                                                       {"GET_ROWS", "gather"},
                                                       {"SET_ROWS", "cache_write"},
                                                       {"SOFT_MAX", "softmax"},
                                                       {"RMS_NORM", "rms_norm"},
                                                       {"ROPE", "rope"},
                                                       {"ARGSORT", "top_k"},
                                                       {"CPY", "cast"},
                                                       {"ADD", "add"}};
  for (const auto& [name, op] : names) {
    const TriageMatch match =
        expect_case_runs_on_gpus("file type = Q6_K\nggml_cuda_compute_forward: " + name +
                                 " failed\nCUDA error: unspecified launch failure\nne = [40, 3]");
    EXPECT_EQ(match.test_case.graphs.front().nodes.back().op, op);
  }
}

TEST(Triage, ExtractsTheFactsOfAnUnknownFailure) {
  const auto [facts, match] = triage_log(
      "PyTorch version: 2.4.1+cu121\nGPU 0: NVIDIA L4\n"
      "  y = torch.bmm(a, b)  # bfloat16, torch.Size([4, 9, 16])\n"
      "\x1b[31mValueError: the \a batch is odd\r\nexiting");
  EXPECT_FALSE(match);
  EXPECT_EQ(facts.error, "ValueError: the   batch is odd");
  EXPECT_EQ(facts.library, "torch");
  EXPECT_EQ(facts.version, "PyTorch 2.4.1");
  EXPECT_EQ(facts.devices.rig, parse_rig("sim:8.9"));
  EXPECT_EQ(facts.op, Op::dot);
  EXPECT_EQ(facts.types, std::vector{ElementType::bf16});
  EXPECT_EQ(facts.shapes, (std::vector<Extents>{{4, 9, 16}}));
  EXPECT_EQ(triage_log("").facts.error, "");
  EXPECT_FALSE(triage_log("Segmentation fault (core dumped)").match);
}

TEST(Triage, AnOversizedProductIsScaledDown) {
  const Case test_case =
      triage_log("CUBLAS_STATUS_INTERNAL_ERROR m 999999999 n 999999999 k 64").match->test_case;
  EXPECT_EQ(test_case.graphs.front().nodes.front().shape, (std::vector<int64_t>{3815, 64}));
}

TEST(Triage, ParsesTheGpusOfEachLogFormat) {
  const std::pair<const char*, const char*> logs[] = {
      {"msg=x id=GPU-a compute=6.1 total=\"11.0 GiB\"\r\nmsg=x id=GPU-b compute=6.1 total=\"11.0 "
       "GiB\"\r\n"
       "msg=x id=GPU-a compute=6.1 total=\"11.0 GiB\"",
       "sim:2x6.1@11GiB"},
      {"  Device 0: A, compute capability 7.5, VMM: yes\r  Device 1: B, compute capability 8.9",
       "sim:7.5,8.9"},
      {"msg=x id=GPU-a filter_id=\"\" compute=12.0 pci_id=0000:01:00.0 total=\"15.5 GiB\"\n"
       "msg=x id=GPU-b filter_id=\"\" compute=8.6\nmsg=\"system memory\" total=\"64 GiB\"",
       "sim:12.0@15872MiB,8.6"},
      {"GPU 0: NVIDIA H200\nGPU 1: NVIDIA H200\nGPU 2: Tesla T4", "sim:2x9.0,t4"},
      {"|   0  NVIDIA RTX A5000   Off |\n|   1  NVIDIA RTX 6000 Ada Gene... On |", "sim:8.6,8.9"},
      {"GPU 0,1,2: Quadro RTX 6000", "sim:3x7.5"},
      {"#3 0x00007f31a100b200 in abort ()\nsm_86\n1 error", "sim:8.6"},
      {"NVIDIA A100-SXM4-80GB", "sim:a100"},
      {"on my GeForce RTX 5080", "sim:rtx5080"},
      {"we have 8x H800 here", "sim:8x9.0"},
      {"RTX 4060 Ti * 2; it has a total capacity of 16.00 GiB", "sim:2x8.9@16GiB"},
      {"line 3090 fails on a 4070", "sim:8.9"},
      {"Fails on V-100\nI have four V100s, and an A100 works", "sim:4xv100"},
      {"Hardware: 2x RTX 3060 12GB + Tesla P40", "sim:2x8.6,p40"},
      {"RTX 5000 Blackwell", "sim:12.0"},
      {"ptxas --gpu-name=sm_120a kernel.ptx", "sim:12.0"},
      {"module attributes {ttg.target = \"cuda:90\"}", "sim:9.0"},
      {"Required: 200000, Hardware limit: 166912.", "sim:8.0"},
      {"compute capability x, sm_", "cpu"}};
  for (const auto& [log, rig] : logs) {
    EXPECT_EQ(to_string(parse_log_devices(LogText(log)).rig), to_string(parse_rig(rig))) << log;
  }
  EXPECT_EQ(parse_log_devices(LogText("AMD Radeon RX 7800 XT, 16 GB")).other_gpu,
            "Radeon RX 7800 XT");
}

}  // namespace
}  // namespace temper::fuzz
