#include "fuzz/check/kernel_choice.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>

#include "fuzz/check/failure.h"
#include "runtime/gpu/gpu_device.h"

namespace temper::fuzz {
namespace {

using enum ElementType;
using KernelNames = std::vector<std::string_view>;

constexpr std::string_view kPortable = "portable";
constexpr int64_t kMinTileExtent = 5;
// Which kernel a dot gets is a matter of tuning while one of M, N and K is below this.
constexpr int64_t kMinLargeExtent = 256;

struct GpuFeatures {
  GpuFeatures(const gpu::Properties& properties, bool deterministic)
      : hardware_level(properties.capability.get_sm_version()),
        level(std::min(hardware_level, properties.compiled_capability.get_sm_version())),
        has_tensor_cores(properties.model.find("GTX 16") == std::string::npos),
        is_deterministic(deterministic) {}

  bool is_known() const {
    constexpr std::array kKnownLevels = {50, 52, 53, 60, 61,  62,  70,  72,  75,  80,  86,
                                         87, 88, 89, 90, 100, 101, 103, 107, 110, 120, 121};
    return std::ranges::count(kKnownLevels, hardware_level) > 0;
  }

  bool has_f16_tensor_cores() const {
    return has_tensor_cores && (level >= 75 || (level >= 70 && hardware_level < 80));
  }
  // Whether cuBLASLt has tensor-core instructions that Temper's own kernels do not use.
  bool is_hopper_or_blackwell() const {
    return is_known() && (hardware_level == 90 || (hardware_level >= 100 && hardware_level <= 110));
  }

  int hardware_level;
  int level;  // The capability level of the compiled code that the GPU runs.
  bool has_tensor_cores;
  bool is_deterministic;
};

// Whether each input is contiguous, with its offset and row length multiples of `alignment`
// elements.
bool are_inputs_aligned(const KernelRequest& request, int64_t alignment) {
  return std::ranges::all_of(request.inputs, [&](const Layout& input) {
    return input.get_rank() > 0 && input.is_contiguous() &&
           (input.offset | input.shape.back()) % alignment == 0;
  });
}

// A float `dot` or `linear`.
struct Matmul {
  explicit Matmul(const KernelRequest& request)
      : left(request.inputs[0]), right(request.inputs[1]), is_linear(request.op == Op::linear) {
    if (is_linear) {
      column_count = right.shape[0];
      row_count = request.output.get_element_count() / column_count;
    } else {
      row_count = left.get_rank() > 1 ? left.shape[left.get_rank() - 2] : 1;
      column_count = right.get_rank() > 1 ? right.shape.back() : 1;
    }
    if (has_operand_type(f32) && !is_linear) precision = request.precision;
  }

  bool has_operand_type(ElementType type) const {
    return left.element == type && right.element == type;
  }

  bool is_contiguous_along_k() const {
    return is_linear || (left.strides.back() == 1 &&
                         right.strides[std::max<size_t>(right.get_rank(), 2) - 2] == 1);
  }

  const Layout& left;
  const Layout& right;
  bool is_linear;
  int64_t row_count = 0;
  int64_t column_count = 0;
  int64_t depth = left.shape.back();
  Precision precision = Precision::ieee;
};

std::string_view get_builtin_dot_kernel(const Matmul& matmul, const GpuFeatures& features) {
  if (std::min(matmul.row_count, matmul.column_count) < kMinTileExtent) {
    const bool is_long = matmul.depth >= 32 && matmul.is_contiguous_along_k();
    return is_long && features.level >= 30 ? "dot_vector" : kPortable;
  }
  if (features.level >= 80) {
    if (matmul.precision == Precision::tf32x3) return "dot_mma_tf32x3";
    if (matmul.precision == Precision::tf32) return "dot_mma_tf32";
    if (matmul.has_operand_type(bf16)) return "dot_mma_m16n8k16_bf16";
    if (matmul.has_operand_type(f16)) return "dot_mma_m16n8k16_f16";
  }
  if (matmul.has_operand_type(f16) && features.has_tensor_cores) {
    if (features.level >= 75) return "dot_mma_m16n8k8_f16";
    if (features.level >= 70 && features.hardware_level < 80) return "dot_mma_m8n8k4_f16";
  }
  return "dot_fma";
}

// Returns "" if cuBLASLt is not used for `matmul` on this GPU.
std::string_view get_cublas_dot_kernel(const Matmul& matmul, const GpuFeatures& features) {
  if (!features.is_known()) return "";
  if (matmul.has_operand_type(f16) || matmul.has_operand_type(bf16) ||
      matmul.precision == Precision::tf32) {
    if (features.is_hopper_or_blackwell())
      return features.hardware_level == 90 ? "dot_cublaslt_wgmma" : "dot_cublaslt_tcgen05";
  }
  return matmul.has_operand_type(f32) && get_builtin_dot_kernel(matmul, features) == "dot_fma"
             ? "dot_cublaslt_ieee"
             : "";
}

KernelNames get_dot_kernels(KernelRequest request, const GpuFeatures& features) {
  // FP8 operands are copied to f16 first.
  for (Layout& input : request.inputs) {
    if (is_float8(input.element)) input = Layout::make_contiguous({f16, input.shape});
  }
  const Matmul matmul(request);
  const std::string_view library = get_cublas_dot_kernel(matmul, features);
  const bool is_large =
      std::min({matmul.row_count, matmul.column_count, matmul.depth}) >= kMinLargeExtent;
  const bool has_single_batch_axis = matmul.left.get_rank() <= 3 && matmul.right.get_rank() <= 3;
  if (!library.empty() && is_large && has_single_batch_axis && are_inputs_aligned(request, 1))
    return {library};
  KernelNames names = {get_builtin_dot_kernel(matmul, features)};
  if (!library.empty()) names.push_back(library);
  if (features.level >= 80 && !matmul.is_linear && !is_large)
    names.emplace_back("dot_small_batched");
  if (matmul.precision == Precision::tf32x3 && features.is_hopper_or_blackwell())
    names.emplace_back("dot_cublaslt_tf32x3");
  return names;
}

// Where `linear` changes from its decoding kernels to its prompt kernels is a matter of tuning, so
// either kind is permitted between these token counts.
constexpr int64_t kMinPromptTokenCount = 5;
constexpr int64_t kMaxDecodeTokenCount = 64;

int64_t get_token_count(const KernelRequest& request) {
  return request.output.get_element_count() / request.output.shape.back();
}

KernelNames get_float_linear_kernels(const KernelRequest& request, const GpuFeatures& features) {
  const Layout& x = request.inputs[0];
  const int64_t depth = x.shape.back();
  const bool allows_matvec = features.level >= 30 && x.element == f32 &&
                             request.output.shape.back() >= 8 && depth >= 64 && depth % 8 == 0 &&
                             x.offset % 4 == 0;
  if (allows_matvec &&
      (features.is_deterministic || get_token_count(request) < kMinPromptTokenCount)) {
    return {"float_matvec"};
  }
  if (features.is_deterministic)
    return {depth >= 32 && features.level >= 30 ? "dot_vector" : kPortable};
  KernelNames names = get_dot_kernels(request, features);
  if (allows_matvec && features.has_f16_tensor_cores()) {
    // Without cuBLASLt, a matrix that is converted in parts has no tensor-core kernel.
    const bool has_kernel = features.is_known() || request.inputs[1].get_element_count() <= 1 << 20;
    if (has_kernel && get_token_count(request) >= kMaxDecodeTokenCount) names.clear();
    names.emplace_back("linear_scaled_f16");
    if (features.level >= 80) names.emplace_back("linear_bf16_pair");
  }
  if (allows_matvec && get_token_count(request) <= kMaxDecodeTokenCount)
    names.emplace_back("float_matvec");
  return names;
}

KernelNames get_integer_kernels(const KernelRequest& request, const GpuFeatures& features) {
  if (request.inputs[1].shape.back() == 0) return {kPortable};
  if (features.level < 61) return {features.level >= 30 ? "quantized_vector" : kPortable};
  const int64_t token_count = get_token_count(request);
  const bool has_ampere_kernel = features.level >= 80;
  if (token_count < kMinPromptTokenCount && !features.is_deterministic) {
    if (!has_ampere_kernel) return {"quantized_dp4a_vector"};
    return {"quantized_dp4a_vector", "quantized_mma_m16n8k16"};
  }
  if (has_ampere_kernel) return {"quantized_mma_m16n8k16"};
  if (features.is_deterministic) return {"quantized_dp4a_vector"};
  const bool has_mma = features.level >= 75 && features.has_tensor_cores;
  return {has_mma ? "quantized_mma_m8n8k16" : "quantized_dp4a"};
}

KernelNames get_quantized_kernels(const KernelRequest& request, const GpuFeatures& features) {
  KernelNames names = get_integer_kernels(request, features);
  if (features.has_f16_tensor_cores() && !features.is_deterministic &&
      get_token_count(request) >= kMinPromptTokenCount) {
    names.emplace_back("quantized_cublaslt_f16");
  }
  return names;
}

// Whether `request` is the attention of a usual prompt, which must run on tensor cores.
bool is_prompt_attention(const KernelRequest& request) {
  const Layout& keys = request.inputs[1];
  return request.output.shape[0] >= kMaxDecodeTokenCount && keys.element != f32 &&
         (keys.shape[3] == 64 || keys.shape[3] == 128) && keys.shape[0] > 0 &&
         std::has_single_bit(static_cast<uint64_t>(keys.shape[2])) &&
         (request.inputs[0].offset | keys.offset | request.inputs[2].offset) % 8 == 0;
}

KernelNames get_attention_kernels(const KernelRequest& request, const GpuFeatures& features) {
  constexpr int64_t kMaxPortableHeadDim = 1024;
  const int64_t head_dim = request.output.shape.back();
  if (head_dim % 4 != 0) return {kPortable};
  KernelNames names = {"attention_decode", "attention_flash_split", "attention_flash"};
  if (features.level >= 80 && !features.is_deterministic) {
    if (is_prompt_attention(request)) names.clear();
    names.emplace_back("attention_mma");
  }
  if (head_dim > kMaxPortableHeadDim ||
      (request.inputs[1].offset | request.inputs[2].offset) % 4 != 0) {
    names.push_back(kPortable);
  }
  return names;
}

KernelNames get_elementwise_kernels(const KernelRequest& request, const GpuFeatures& features) {
  if (!is_scalar(request.output.element)) {
    return {features.level >= 30 && are_inputs_aligned(request, 4) ? "quantize_vec4" : kPortable};
  }
  const ElementType type = request.inputs[0].element;
  const bool is_copy = request.op == Op::cast && type == request.output.element;
  if (!is_copy && (!is_float(type) || !is_float(request.output.element))) return {kPortable};
  const bool have_output_shape = std::ranges::all_of(
      request.inputs, [&](const Layout& input) { return input.shape == request.output.shape; });
  if (have_output_shape && are_inputs_aligned(request, 4)) return {"elementwise_quads"};
  return {"elementwise_quads", kPortable};
}

// For `rope` and `cache_write`.
bool are_heads_vec4_aligned(const KernelRequest& request) {
  return is_float(request.output.element) &&
         (request.output.shape.back() | request.inputs[0].offset | request.inputs[1].offset) % 4 ==
             0;
}

// Returns the kernels for an op that has `group_kernel`, whose threads share `work_count` values.
// From which count on that pays is a matter of tuning.
KernelNames get_group_kernels(std::string_view group_kernel, int64_t work_count,
                              const GpuFeatures& features) {
  if (features.level < 30) return {kPortable};
  if (work_count >= 128) return {group_kernel};
  return {group_kernel, kPortable};
}

KernelNames get_indexed_linear_kernels(const KernelRequest& request, const GpuFeatures& features) {
  const Layout& experts = request.inputs[1];
  if (features.level < 30) return {kPortable};
  const bool has_packed_tiles =
      !is_float(experts.element) && experts.shape[1] % 16 == 0 && experts.shape[2] > 0;
  return {has_packed_tiles && features.level >= 61 ? "indexed_dp4a_vector" : "indexed_vector"};
}

// Returns the permitted kernels: several if the selection depends on alignment or tile sizes.
KernelNames get_expected_kernels(const KernelRequest& request, const GpuFeatures& features) {
  switch (request.op) {
    case Op::dot: return get_dot_kernels(request, features);
    case Op::linear:
      return is_float(request.inputs[1].element) ? get_float_linear_kernels(request, features)
                                                 : get_quantized_kernels(request, features);
    case Op::attention: return get_attention_kernels(request, features);
    case Op::softmax:
    case Op::rms_norm:
    case Op::layer_norm:
      return {features.level >= 30 && request.output.shape.back() >= 16 ? "row_teams" : kPortable};
    case Op::sum:
    case Op::mean:
    case Op::max:
      return get_group_kernels(
          "reduction_groups",
          request.inputs[0].get_element_count() / request.output.get_element_count(), features);
    case Op::cumsum:
      return get_group_kernels(
          "reduction_groups",
          request.output.shape[resolve_axis(request.attributes.axis, request.output.get_rank())],
          features);
    case Op::top_k:
      return get_group_kernels("top_k_groups",
                               request.attributes.k > 1024 ? 0 : request.inputs[0].shape.back(),
                               features);
    case Op::dense_attention:
      return get_group_kernels("dense_attention_groups", request.output.shape.back(), features);
    case Op::indexed_linear: return get_indexed_linear_kernels(request, features);
    case Op::concat:
    case Op::take_along_axis: return {kPortable};
    case Op::rope:
      return {are_heads_vec4_aligned(request) && request.inputs[1].shape[1] % 4 == 0 ? "rope_vec4"
                                                                                     : kPortable};
    case Op::cache_write: return {are_heads_vec4_aligned(request) ? "cache_write_vec4" : kPortable};
    case Op::gather: return {kPortable};
    case Op::cast:
    case Op::add... Op::gelu_erf: return get_elementwise_kernels(request, features);
    case Op::input:
    case Op::weights:
    case Op::state:
    case Op::permute:
    case Op::slice:
    case Op::reshape: break;
  }
  return {};
}

}  // namespace

void check_kernel_choices(const Plan& plan, std::span<Device* const> devices) {
  for (const Launch& launch : plan.launches) {
    if (launch.device == kHost || !launch.kernel) continue;
    const auto& device = static_cast<const gpu::GpuDevice&>(*devices[launch.device]);
    const KernelNames expected = get_expected_kernels(
        launch.request,
        GpuFeatures(device.get_driver().get_properties(), device.get_features().is_deterministic));
    const std::string& kernel = launch.kernel->get_info().name;
    if (std::ranges::count(expected, kernel) > 0) continue;
    Failure failure(
        Check::kernel_choice,
        fmt::format("{} of {} on {} uses kernel '{}'; expected '{}'", get_name(launch.request.op),
                    to_string(launch.request.inputs.front()), device.get_name(), kernel,
                    fmt::join(expected, "' or '")));
    failure.result.op = get_name(launch.request.op);
    failure.result.kernel = kernel;
    failure.result.device = device.get_name();
    throw std::move(failure);
  }
}

}  // namespace temper::fuzz
