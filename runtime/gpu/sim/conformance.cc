#include "runtime/gpu/sim/conformance.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>

#include "runtime/base/random.h"
#include "runtime/gpu/command.h"
#include "runtime/gpu/sim/sim_driver.h"

namespace temper::gpu::sim {
namespace {

using kernels::Intrinsic;
using kernels::LaneRegisters;
using Lanes = std::vector<LaneRegisters>;

constexpr int kLaneCount = 4096;

// Returns seeded inputs for `intrinsic`. None is NaN, because a GPU need not preserve NaN payloads.
Lanes make_lanes(Intrinsic intrinsic, bool are_integers) {
  Random random(static_cast<uint64_t>(intrinsic));
  const auto generate_value = [&] {
    if (are_integers) return static_cast<float>(random.next_in_range(-9, 9));
    const double value = random.next_normal();
    return static_cast<float>(std::ldexp(value, static_cast<int>(random.next_in_range(-12, 6))));
  };
  const auto generate_pair = [&]<class Half>(Half) {
    const uint32_t low = from_float<Half>(generate_value()).bits;
    return low | uint32_t{from_float<Half>(generate_value()).bits} << 16;
  };
  const bool has_int8_operands = intrinsic == Intrinsic::dp4a ||
                                 intrinsic == Intrinsic::mma_m8n8k16_s8 ||
                                 intrinsic == Intrinsic::mma_m16n8k16_s8;
  const auto generate_operand = [&] {
    if (has_int8_operands) return static_cast<uint32_t>(random.next());
    if (intrinsic == Intrinsic::mma_m16n8k16_bf16) return generate_pair(BFloat16{});
    if (intrinsic <= Intrinsic::mma_m16n8k16_f16 || intrinsic == Intrinsic::f16_to_f32)
      return generate_pair(Float16{});
    return std::bit_cast<uint32_t>(generate_value());
  };
  Lanes lanes(kLaneCount);
  for (LaneRegisters& lane : lanes) {
    std::ranges::generate(lane.a, generate_operand);
    std::ranges::generate(lane.b, generate_operand);
    std::ranges::generate(lane.c, [&] {
      return has_int8_operands ? static_cast<uint32_t>(random.next_below(1000))
                               : std::bit_cast<uint32_t>(generate_value());
    });
  }
  return lanes;
}

Lanes run_probe(Driver& driver, Intrinsic intrinsic, Lanes lanes) {
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(lanes));
  const auto release = [&](std::byte* memory) { driver.release(memory, bytes.size()); };
  const std::unique_ptr<std::byte, decltype(release)> memory(driver.allocate(bytes.size()),
                                                             release);
  const kernels::Probe probe{intrinsic, reinterpret_cast<LaneRegisters*>(memory.get()), kLaneCount};
  const OwnedStream stream = open_stream(driver);
  driver.upload(stream.get(), memory.get(), bytes.data(), bytes.size());
  const Grid grid{kLaneCount / 128, 128, kernels::Probe::get_rows().get_end_offset()};
  driver.submit(stream.get(), {KernelLaunch{grid, probe}, "the probe"});
  driver.download(stream.get(), bytes.data(), memory.get(), bytes.size());
  driver.synchronize(stream.get());
  return lanes;
}

}  // namespace

std::vector<ConformanceResult> compare_with_simulation(Driver& driver,
                                                       const Properties& properties) {
  const auto simulated_drivers = open_simulated_drivers(
      {{"simulation", properties.capability, properties.compiled_capability, UINT32_MAX, 1}});
  std::vector<ConformanceResult> results;
  for (int index = 0; index <= static_cast<int>(kernels::kLastIntrinsic); ++index) {
    const auto intrinsic = static_cast<Intrinsic>(index);
    const Instruction instruction = get_instruction(intrinsic);
    if (properties.compiled_capability.get_sm_version() < instruction.min_sm_version) continue;
    for (const bool are_integers : {true, false}) {
      // Later GPUs round mma.m8n8k4 differently, and kernel selection gives them other
      // instructions.
      if (!are_integers && intrinsic == Intrinsic::mma_m8n8k4_f16 &&
          properties.capability.get_sm_version() >= 75)
        continue;
      const Lanes inputs = make_lanes(intrinsic, are_integers);
      const Lanes actual = run_probe(driver, intrinsic, inputs);
      const Lanes expected = run_probe(*simulated_drivers[0], intrinsic, inputs);
      ConformanceResult result{instruction.ptx, are_integers ? "integers" : "random", kLaneCount};
      for (int lane = 0; lane < kLaneCount; ++lane) {
        if (!std::ranges::equal(actual[lane].c, expected[lane].c)) ++result.mismatch_count;
      }
      results.push_back(result);
    }
  }
  return results;
}

}  // namespace temper::gpu::sim
