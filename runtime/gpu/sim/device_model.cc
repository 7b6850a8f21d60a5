#include "runtime/gpu/sim/device_model.h"

#include <array>

#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/gpu/kernels/probe.h"

namespace temper::gpu::sim {
namespace {

struct KnownModel {
  std::string_view name;
  std::string_view display_name;
  Capability capability;
  uint64_t gibibytes;
  int multiprocessor_count;
};

constexpr auto kKnownModels = std::to_array<KnownModel>({
    {"m40", "Tesla M40", {5, 2}, 12, 24},
    {"p100", "Tesla P100", {6, 0}, 16, 56},
    {"p40", "Tesla P40", {6, 1}, 24, 30},
    {"gtx1080ti", "GeForce GTX 1080 Ti", {6, 1}, 11, 28},
    {"v100", "Tesla V100", {7, 0}, 16, 80},
    {"t4", "Tesla T4", {7, 5}, 16, 40},
    {"gtx1650", "GeForce GTX 1650", {7, 5}, 4, 14},
    {"gtx1660", "GeForce GTX 1660", {7, 5}, 6, 22},
    {"rtx2080ti", "GeForce RTX 2080 Ti", {7, 5}, 11, 68},
    {"a100", "A100", {8, 0}, 40, 108},
    {"rtx3090", "GeForce RTX 3090", {8, 6}, 24, 82},
    {"rtx4090", "GeForce RTX 4090", {8, 9}, 24, 128},
    {"h100", "H100", {9, 0}, 80, 132},
    {"b200", "B200", {10, 0}, 180, 148},
    {"rtx5080", "GeForce RTX 5080", {12, 0}, 16, 84},
    {"rtx5090", "GeForce RTX 5090", {12, 0}, 32, 170},
});

}  // namespace

int DeviceModel::get_max_shared_bytes() const {
  switch (capability.get_sm_version()) {
    case 70:
    case 72: return 96 * 1024;
    case 75: return 64 * 1024;
    case 80:
    case 87: return 163 * 1024;
    case 86:
    case 88:
    case 89:
    case 120:
    case 121: return 99 * 1024;
    case 90:
    case 100:
    case 101:
    case 103:
    case 110: return 227 * 1024;
    // Shared memory does not grow with the capability, so an unknown GPU has only the guaranteed
    // amount.
    default: return 48 * 1024;
  }
}

std::optional<DeviceModel> find_device_model(std::string_view device) {
  if (const std::optional<Capability> capability = parse_capability(device)) {
    return DeviceModel{"simulated " + to_string(*capability), *capability, *capability, 8 * kGiB,
                       16};
  }
  for (const KnownModel& known_model : kKnownModels) {
    if (known_model.name != device) continue;
    return DeviceModel{"simulated " + std::string(known_model.display_name), known_model.capability,
                       known_model.capability, known_model.gibibytes * kGiB,
                       known_model.multiprocessor_count};
  }
  return std::nullopt;
}

std::vector<std::string_view> get_known_model_names() {
  std::vector<std::string_view> names;
  names.reserve(kKnownModels.size());
  for (const KnownModel& known_model : kKnownModels) names.push_back(known_model.name);
  return names;
}

Instruction get_instruction(kernels::Intrinsic intrinsic) {
  using enum kernels::Intrinsic;
  switch (intrinsic) {
    case mma_m8n8k4_f16: return {"mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32", 70};
    case mma_m16n8k8_f16: return {"mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32", 75};
    case mma_m16n8k16_f16: return {"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", 80};
    case mma_m16n8k16_bf16: return {"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32", 80};
    case mma_m16n8k8_tf32: return {"mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32", 80};
    case mma_m8n8k16_s8: return {"mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32", 75};
    case mma_m16n8k16_s8: return {"mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32", 80};
    case shuffle: return {"shfl.sync.bfly.b32", 30};
    case f16_to_f32: return {"cvt.f32.f16", 0};
    case f32_to_f16: return {"cvt.rn.f16.f32", 0};
    case dp4a: return {"dp4a.s32.s32", 61};
    case to_tf32: return {"cvt.rna.tf32.f32", 80};
    case pack_f16: return {"cvt.rn.f16x2.f32", 80};
    case load_matrices: return {"ldmatrix.sync.aligned.m8n8.x4.shared.b16", 75};
    case load_transposed_matrices: return {"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16", 75};
    case copy_async_4: return {"cp.async.ca.shared.global", 80};
    case copy_async_16: return {"cp.async.cg.shared.global", 80};
  }
  fail(ErrorCode::internal, "there is no intrinsic {}", static_cast<int>(intrinsic));
}

}  // namespace temper::gpu::sim
