// Tests the CUDA driver and `cuda:` device sets against a fake CUDA runtime.
#include <gmock/gmock.h>

#include <thread>

#include "fuzz/check/check.h"
#include "fuzz/generate/generate.h"
#include "runtime/base/error_testing.h"
#include "runtime/base/units.h"
#include "runtime/gpu/cuda/fake/host.h"
#include "runtime/gpu/testing.h"
#include "runtime/rig/rig.h"

namespace temper::gpu::cuda::fake {
namespace {

using enum ElementType;
using testing::check_kernel;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using testing::KernelTestCase;
using testing::make_operand;
using testing::make_random_operand;

Rig open_test_rig(std::string_view text) { return open_rig(parse_rig(text), {.thread_count = 1}); }

KernelTestCase make_large_dot(ElementType type, Precision precision = Precision::ieee) {
  return {Op::dot,
          {make_random_operand(type, {2, 72, 80}), make_random_operand(type, {80, 64}, 2)},
          {},
          precision};
}

// Eight matmuls on one stream, which is enough for graph capture.
class DotBatch {
 public:
  explicit DotBatch(Device& gpu)
      : kernel_(gpu.prepare(KernelTestCase{
            Op::dot, {make_random_operand(f32, {64, 64}), make_random_operand(f32, {64, 64})}}
                                .make_request())),
        input_(gpu, kValueCount * sizeof(float)),
        output_(gpu, input_.size()),
        workspace_(gpu, kernel_->get_info().workspace_bytes),
        stream_(gpu.open_stream()) {}

  void expect_square_of(float value) {
    std::vector<float> values(kValueCount, value);
    auto* bytes = reinterpret_cast<std::byte*>(values.data());
    const DevicePointer inputs[] = {input_.get(), input_.get()};
    stream_->upload(input_.get(), bytes, input_.size());
    for (int i = 0; i < 8; ++i)
      stream_->launch(*kernel_, {inputs, output_.get(), workspace_.get()});
    stream_->download(bytes, output_.get(), output_.size());
    stream_->synchronize();
    const float expected = 64 * value * value;
    EXPECT_THAT(values, ::testing::Each(::testing::FloatNear(expected, expected * 1e-5F)));
  }

 private:
  static constexpr size_t kValueCount = size_t{64} * 64;

  std::unique_ptr<const Kernel> kernel_;
  DeviceMemory input_;
  DeviceMemory output_;
  DeviceMemory workspace_;
  std::unique_ptr<Stream> stream_;
};

class CudaDriver : public ::testing::Test {
 protected:
  ~CudaDriver() override {
    EXPECT_THAT(host.violations, IsEmpty());
    EXPECT_EQ(host.live_object_count, 0);
    if (host.sticky_error == cudaSuccess) {
      EXPECT_THAT(host.allocations, IsEmpty());
    }
  }

  FakeHost host{{"gtx1080ti", "h100", "rtx5080"}};
};

TEST_F(CudaDriver, GeneratedCasesPassOnFullSplitAndLimitedGpus) {
  for (const std::string_view rig : {"cuda", "cuda:4x1@1GiB", "cuda:1/6.1,1/7.0,2/7.5"}) {
    fuzz::GeneratorOptions options{.rig = parse_rig(rig)};
    // Those are sized for the speed of a real GPU, and would take the simulator minutes each.
    options.supported.disable(fuzz::Feature::production_sizes);
    uint64_t gpu_node_count = 0;
    for (uint64_t seed = 0; seed < 100; ++seed) {
      fuzz::Case test_case = fuzz::generate_case(seed, options);
      test_case.faults.fail_host_allocation.reset();  // CUDA does not use `operator new`.
      const fuzz::Result result = fuzz::check_case(test_case);
      EXPECT_EQ(result.verdict, fuzz::Verdict::pass)
          << rig << ", " << seed << ": " << result.message;
      gpu_node_count += result.gpu_node_count;
    }
    EXPECT_GT(gpu_node_count, 100) << rig;
  }
  EXPECT_GT(host.call_counts["cudaMemcpyPeerAsync"], 0);
  EXPECT_GT(host.call_counts["cudaStreamWaitEvent"], 0);
}

TEST_F(CudaDriver, UnusableHostReportsTheCauseAndAutoUsesTheCpu) {
  const auto expect_cause = [](const std::string& cause) {
    EXPECT_THAT([] { open_test_rig("cuda"); }, FailsWith(ErrorCode::not_found, cause));
    const Rig rig = open_test_rig("auto");
    EXPECT_THAT(rig.get_gpus(), IsEmpty());
    EXPECT_THAT(rig.get_notices(), ::testing::Each(HasSubstr(cause)));
    EXPECT_THAT(rig.get_notices().back(), HasSubstr("Using the CPU"));
  };
  host.gpus_without_code = {0, 1, 2};
  expect_cause("has no code that the GPU can run");
  host.error_by_function["cudaSetDevice"] = cudaErrorDevicesUnavailable;
  expect_cause("other programs use the GPU");
  host.gpus.clear();
  expect_cause("finds no GPU");
  host.driver_version = 11040;
  expect_cause("update the driver");
  host.driver_version = 0;
  expect_cause("no NVIDIA driver is installed");
}

TEST_F(CudaDriver, SkipsAGpuWithoutCompiledCode) {
  host.gpus_without_code = {0};
  const Rig rig = open_test_rig("auto");
  EXPECT_EQ(rig.get_gpus().size(), 2);
  EXPECT_THAT(rig.get_notices(),
              ElementsAre(HasSubstr("GTX 1080 Ti, capability 6.1) is not usable")));
}

TEST_F(CudaDriver, SplitGpusHaveTheirOwnMemory) {
  const Rig rig = open_test_rig("cuda:2x0@1GiB");
  EXPECT_TRUE(rig.get_gpus()[1]->can_copy_from(*rig.get_gpus()[0]));
  const DeviceMemory allocation(*rig.get_gpus()[0], kGiB);
  EXPECT_THAT([&] { rig.get_gpus()[0]->allocate(1); },
              FailsWith(ErrorCode::out_of_memory, "are free"));
  EXPECT_EQ(rig.get_gpus()[1]->get_available_memory(), kGiB);
}

TEST_F(CudaDriver, CapabilityLimitSelectsOlderKernels) {
  EXPECT_EQ(check_kernel(*open_test_rig("cuda:1/7.5").get_gpus()[0], make_large_dot(f16)).name,
            "dot_mma_m16n8k8_f16");
  EXPECT_EQ(check_kernel(*open_test_rig("cuda:1/6.1").get_gpus()[0], make_large_dot(f16)).name,
            "dot_fma");
  EXPECT_THAT([] { open_test_rig("cuda:0/7.5"); },
              FailsWith(ErrorCode::not_found, "below the requested limit"));
}

TEST_F(CudaDriver, LaunchesOverlapFromCapability9) {
  const KernelTestCase test_case{Op::silu, {make_random_operand(f32, {8})}};
  for (const std::string_view rig : {"cuda:0", "cuda:1/8.9"}) {
    check_kernel(*open_test_rig(rig).get_gpus()[0], test_case);
  }
  EXPECT_EQ(host.overlapping_launch_count, 0);
  check_kernel(*open_test_rig("cuda:1").get_gpus()[0], test_case);
  EXPECT_EQ(host.overlapping_launch_count, 1);
}

TEST_F(CudaDriver, QueriesPeerAccess) {
  for (const bool has_access : {true, true, false}) {
    host.has_peer_access = has_access;
    const Rig rig = open_test_rig("cuda");
    EXPECT_EQ(rig.get_gpus()[1]->can_copy_from(*rig.get_gpus()[0]), has_access);
  }
}

TEST_F(CudaDriver, CublasLtRunsEachTypeAndPreservesIeee) {
  const Rig rig = open_test_rig("cuda:1");
  for (KernelTestCase test_case : {make_large_dot(f32), make_large_dot(f32, Precision::tf32),
                                   make_large_dot(f16), make_large_dot(bf16)}) {
    for (const size_t input : {0, 1, 0}) {
      EXPECT_THAT(check_kernel(*rig.get_gpus()[0], test_case).name, HasSubstr("cublaslt"));
      test_case.inputs[input] = test_case.inputs[input].transposed();
    }
  }
  DotBatch(*rig.get_gpus()[0]).expect_square_of(2049);  // TF32 would make it 2048.
}

TEST_F(CudaDriver, FallsBackToOwnKernelsWithoutCublasLt) {
  for (const char* function : {"cublasLtMatmulAlgoGetHeuristic", "cublasLtCreate"}) {
    host.error_by_function = {{function, cudaErrorUnknown}};
    EXPECT_EQ(check_kernel(*open_test_rig("cuda:1").get_gpus()[0], make_large_dot(f16)).name,
              "dot_mma_m16n8k16_f16");
  }
}

TEST_F(CudaDriver, WideAttentionOptsInToSharedMemoryOnEachGpu) {
  const testing::Operand cache = make_random_operand(f16, {1, 1, 40, 512}, 2);
  const KernelTestCase wide_head_case{
      Op::attention,
      {make_random_operand(f32, {1, 4, 512}), cache, cache, make_operand({i32, {1, 1}}, {0}),
       make_operand({i32, {1, 3}}, {0, 0, 9})},
      {.scale = 0.05F}};
  const Rig rig = open_test_rig("cuda");
  const int initial_call_count = host.call_counts["cudaFuncSetAttribute"];
  for (Device* gpu : rig.get_gpus()) check_kernel(*gpu, wide_head_case);
  EXPECT_EQ(host.call_counts["cudaFuncSetAttribute"] - initial_call_count, 2);
}

TEST_F(CudaDriver, ARepeatedBatchBecomesAGraph) {
  const Rig rig = open_test_rig("cuda:1");
  DotBatch batch(*rig.get_gpus()[0]);
  for (const float value : {1.0F, 2.0F, 3.0F}) batch.expect_square_of(value);
  EXPECT_EQ(host.call_counts["cublasLtMatmul"], 16);
  EXPECT_EQ(host.call_counts["cudaGraphLaunch"], 2);
}

TEST_F(CudaDriver, FallsBackToLaunchesWhenCaptureFails) {
  const Rig rig = open_test_rig("cuda:1");
  DotBatch batch(*rig.get_gpus()[0]);
  batch.expect_square_of(1);
  host.before_call = [&](std::string_view) { host.invalidate_captures(1); };
  batch.expect_square_of(2);
  host.before_call = nullptr;
  host.error_by_function["cudaGraphInstantiateWithFlags"] = cudaErrorMemoryAllocation;
  batch.expect_square_of(3);
  EXPECT_EQ(host.call_counts["cudaGraphLaunch"], 0);
  host.error_by_function.clear();
  batch.expect_square_of(4);
  EXPECT_EQ(host.call_counts["cudaGraphLaunch"], 1);
}

TEST_F(CudaDriver, OnlyAStickyErrorLosesTheDevice) {
  const Rig rig = open_test_rig("cuda:1");
  DotBatch batch(*rig.get_gpus()[0]);
  DotBatch second_batch(*rig.get_gpus()[0]);
  const auto run = [&] { batch.expect_square_of(1); };
  host.error_by_function = {{"cublasLtMatmul", cudaErrorLaunchOutOfResources}};
  EXPECT_THAT(run, FailsWith(ErrorCode::internal, "cuBLASLt"));
  host.error_by_function = {{"cublasLtMatmulAlgoGetHeuristic", cudaErrorMemoryAllocation}};
  EXPECT_THAT(run, FailsWith(ErrorCode::out_of_memory, "cannot load its kernel"));
  host.error_by_function.clear();
  run();
  host.before_call = [&](std::string_view function) {
    if (function.starts_with("cublasLt")) host.sticky_error = cudaErrorIllegalAddress;
  };
  EXPECT_THAT([&] { second_batch.expect_square_of(1); },
              FailsWith(ErrorCode::device_lost, "restarts"));
}

TEST_F(CudaDriver, NoThreadInitializesAnUnlistedGpu) {
  std::optional<Rig> rig = open_test_rig("cuda:1");
  std::optional<DotBatch> batch(std::in_place, *rig->get_gpus()[0]);
  for (const float value : {1.0F, 2.0F}) batch->expect_square_of(value);
  std::thread([&] { batch.reset(); }).join();
  std::thread([&] { rig.reset(); }).join();
  EXPECT_THAT(host.initialized_gpus, ElementsAre(1));
}

}  // namespace
}  // namespace temper::gpu::cuda::fake
