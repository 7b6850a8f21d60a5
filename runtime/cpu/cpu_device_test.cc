#include "runtime/cpu/cpu_device.h"

#include <gtest/gtest.h>

#include "runtime/base/error_testing.h"
#include "runtime/base/units.h"

namespace temper {
namespace {

TEST(CpuDevice, TracksMemoryAndRecoversFromOutOfMemory) {
  const auto device = open_cpu_device();
  const uint64_t total = device->get_available_memory();
  for (const size_t bytes : {size_t{3}, 5 * kMiB + 1}) {
    const DeviceMemory memory(*device, bytes);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(memory.get()) % device->get_alignment(), 0);
    EXPECT_EQ(device->get_available_memory(), total - bytes);
    EXPECT_THAT([&] { device->allocate(total); }, FailsWith(ErrorCode::out_of_memory, "cpu"));
  }
  EXPECT_EQ(device->get_available_memory(), total);
}

TEST(CpuDevice, RejectsUnsupportedInstructionSet) {
  const bool is_arm = get_supported_instruction_sets().front() == InstructionSet::neon;
  const InstructionSet unsupported_set = is_arm ? InstructionSet::avx2 : InstructionSet::neon;
  EXPECT_THAT([&] { open_cpu_device({.instruction_set = unsupported_set}); },
              FailsWith(ErrorCode::unsupported, std::string(get_name(unsupported_set))));
}

TEST(CpuDevice, PackedSizeIsCloseToFileSize) {
  const auto device = open_cpu_device();
  for (const ElementType type : get_weight_types()) {
    const TensorType matrix{type, {64, 512}};
    EXPECT_LE(device->get_packed_bytes(matrix), matrix.get_size_bytes() * 104 / 100)
        << get_name(type);
  }
}

}  // namespace
}  // namespace temper
