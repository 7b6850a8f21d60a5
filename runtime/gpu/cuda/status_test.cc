#include "runtime/gpu/cuda/status.h"

#include <gmock/gmock.h>

#include <set>

#include "runtime/gpu/cuda/entry_points.h"

namespace temper::gpu::cuda {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

TEST(Status, StickyErrorsLoseTheDevice) {
  for (const int sticky : {214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911}) {
    EXPECT_EQ(get_error_code(static_cast<cudaError_t>(sticky)), ErrorCode::device_lost) << sticky;
  }
  EXPECT_EQ(get_error_code(cudaErrorMemoryAllocation), ErrorCode::out_of_memory);
  EXPECT_EQ(get_error_code(cudaErrorInvalidConfiguration), ErrorCode::internal);
}

TEST(Status, EachUnusableHostErrorNamesItsCause) {
  EXPECT_THAT(explain_unusable_gpu(cudaErrorInsufficientDriver, 0), HasSubstr("no NVIDIA driver"));
  EXPECT_THAT(explain_unusable_gpu(cudaErrorInsufficientDriver, 11040),
              AllOf(HasSubstr("CUDA 11.4"), HasSubstr("update the driver")));
  EXPECT_THAT(explain_unusable_gpu(cudaErrorUnsupportedPtxVersion, 12000),
              HasSubstr("update the driver"));
  EXPECT_THAT(explain_unusable_gpu(cudaErrorStubLibrary, 0), HasSubstr("stub"));
  EXPECT_THAT(explain_unusable_gpu(cudaErrorSystemDriverMismatch, 13000), HasSubstr("reboot"));
  EXPECT_THAT(explain_unusable_gpu(cudaErrorDevicesUnavailable, 13000),
              HasSubstr("other programs"));
  EXPECT_THAT(explain_unusable_gpu(cudaErrorNoDevice, 13000), HasSubstr("CUDA_VISIBLE_DEVICES"));
  EXPECT_THAT(explain_unusable_gpu(cudaErrorNoKernelImageForDevice, 13000),
              HasSubstr("TEMPER_CUDA_TARGETS"));
}

TEST(EntryPoints, AreDistinctForEachKernel) {
  constexpr size_t kKernelCount = std::variant_size_v<kernels::KernelVariant>;
  const auto functions = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::set{
        get_entry_point(kernels::KernelVariant(std::in_place_index<kIndex>)).function...};
  }(std::make_index_sequence<kKernelCount>());
  EXPECT_EQ(functions.size(), kKernelCount);
}

}  // namespace
}  // namespace temper::gpu::cuda
