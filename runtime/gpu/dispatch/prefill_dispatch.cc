// A `linear` with many tokens is bound by arithmetic, so its operands are converted to 16 bits in
// the workspace and multiplied on tensor cores.
#include <algorithm>
#include <utility>

#include "runtime/gpu/dispatch/dispatch.h"
#include "runtime/gpu/dispatch/kernel_selectors.h"
#include "runtime/gpu/dispatch/plan_composition.h"

namespace temper::gpu::selectors {
namespace {

using enum ElementType;

constexpr Location kActivations{Location::Buffer::first_input};
constexpr Location kWeights{Location::Buffer::second_input};

struct LinearShape {
  explicit LinearShape(const KernelRequest& request)
      : row_count(request.inputs[1].shape[0]),
        depth(request.inputs[1].shape[1]),
        token_count(request.output.get_element_count() / row_count) {}

  int64_t row_count;
  int64_t depth;
  int64_t token_count;
};

// Returns why `request` cannot be rounded, or nullopt if it can.
std::optional<RejectionReason> find_rejection(const KernelRequest& request,
                                              const DeviceInfo& device, int64_t min_token_count) {
  const ElementType activation_type = request.inputs[0].element;
  if (request.op != Op::linear || (activation_type != f32 && activation_type != q8_activation))
    return RejectionReason{"requires a linear op with f32 or 8-bit activations"};
  if (!device.features.has(Feature::volta_mma) && !device.features.has(Feature::turing_mma))
    return RejectionReason{"requires tensor cores"};
  const LinearShape shape(request);
  if (shape.token_count < min_token_count) return RejectionReason{"requires more tokens"};
  if (shape.row_count < 8 || shape.depth < 64 || shape.depth % 8 != 0 ||
      request.inputs[0].offset % 4 != 0) {
    return RejectionReason{"requires 8 rows of at least 64 values, aligned to 8"};
  }
  return std::nullopt;
}

// Selects cuBLASLt for `product`, or else one of Temper's own tensor-core kernels.
KernelSelection select_16_bit_product(const RowProduct& product, const DeviceInfo& device) {
  KernelSelection selection = select_row_product(product, device);
  if (std::holds_alternative<LaunchPlan>(selection) ||
      product.output_stride != product.right_row_count) {
    return selection;
  }
  LaunchPlan plan = select_kernel(
      {.op = Op::linear,
       .inputs = {Layout::make_contiguous({product.type, {product.left_row_count, product.depth}}),
                  Layout::make_contiguous(
                      {product.type, {product.right_row_count, product.depth}})},
       .output = Layout::make_contiguous({f32, {product.left_row_count, product.right_row_count}})},
      device);
  if (!plan.uses_tensor_cores) return selection;
  return plan;
}

// The workspace locations of the members of kernels::ScaledF16Rows.
struct ScaledRowLocations {
  Location values;
  Location exponents;

  void bind(kernels::ScaledF16Rows& rows, const OperandPointers& pointers) const {
    rows.values = values.resolve<Float16>(pointers);
    rows.exponents = exponents.resolve<int32_t>(pointers);
  }
};

// Appends the conversion of `row_count` rows of `matrix`, from `first_row` on, to `destination`.
// Quantized weights must start at a tile.
void append_conversion(const TensorType& matrix, Location source, int64_t first_row,
                       int64_t row_count, ScaledRowLocations destination, const DeviceInfo& device,
                       PlanComposer& composer) {
  const int64_t depth = matrix.shape.back();
  const kernels::ScaledF16Rows rows{.row_count = row_count, .row_size = depth};
  if (is_quantized_weight(matrix.element)) {
    using Kernel = kernels::DequantizeToF16;
    const Kernel kernel{{.type = matrix.element, .sub_block_count = depth / kernels::kSubBlockSize},
                        first_row / kernels::kTileRowCount,
                        rows};
    const int thread_count = choose_block_size(
        kernels::get_slice_count(kernel.weights.sub_block_count) * kernels::kWarpSize);
    composer.append_launch(make_grid_for_blocks(device, kernel.get_tile_count(), thread_count,
                                                Kernel::get_maxima().get_end_offset()),
                           kernel, [=](Kernel& bound, const OperandPointers& pointers) {
                             bound.weights.data = source.resolve(pointers);
                             destination.bind(bound.output, pointers);
                           });
    return;
  }
  const kernels::ConvertRowsToF16 kernel{
      {.type = matrix.element},
      rows,
      choose_thread_groups(depth, int64_t{2} * kernels::ValueOctet::kSize,
                           kernels::kMaxThreadsPerBlock)};
  const int64_t row_bytes =
      depth / get_block_size(matrix.element) * get_block_bytes(matrix.element);
  composer.append_launch(make_grid_for_groups(device, row_count, kernel.groups), kernel,
                         [=](auto& bound, const OperandPointers& pointers) {
                           bound.source.data = (source + first_row * row_bytes).resolve(pointers);
                           destination.bind(bound.output, pointers);
                         });
}

// Returns the number of weight rows to convert at a time: equal parts, of complete tiles.
int64_t choose_part_row_count(const LinearShape& shape, const Thresholds& thresholds) {
  const int64_t tile_count = divide_rounding_up(shape.row_count, kernels::kTileRowCount);
  const int64_t max_tile_count = std::max<int64_t>(
      thresholds.max_converted_weight_bytes / (2 * shape.depth) / kernels::kTileRowCount, 1);
  const int64_t part_count = divide_rounding_up(tile_count, max_tile_count);
  return std::min(divide_rounding_up(tile_count, part_count) * kernels::kTileRowCount,
                  shape.row_count);
}

// Converts the activations, and the weights unless they are f16, multiplies them with
// `select_product`, and restores the rows' scales.
KernelSelection select_f16_linear(const KernelRequest& request, const DeviceInfo& device,
                                  KernelSelection (*select_product)(const RowProduct&,
                                                                    const DeviceInfo&)) {
  const LinearShape shape(request);
  PlanComposer composer;
  const auto allocate_rows = [&](int64_t value_row_count, int64_t exponent_count) {
    return ScaledRowLocations{composer.allocate(sizeof(Float16) * value_row_count * shape.depth),
                              composer.allocate(sizeof(int32_t) * exponent_count)};
  };
  const ScaledRowLocations tokens = allocate_rows(shape.token_count, shape.token_count);
  append_conversion(request.inputs[0], kActivations, 0, shape.token_count, tokens, device,
                    composer);

  const bool converts_weights = request.inputs[1].element != f16;
  const int64_t part_row_count =
      converts_weights ? choose_part_row_count(shape, device.features.thresholds) : shape.row_count;
  const ScaledRowLocations weights = converts_weights
                                         ? allocate_rows(part_row_count, shape.row_count)
                                         : ScaledRowLocations{kWeights, kWeights};
  for (int64_t first = 0; first < shape.row_count; first += part_row_count) {
    const int64_t row_count = std::min(part_row_count, shape.row_count - first);
    if (converts_weights) {
      append_conversion(request.inputs[1], kWeights, first, row_count,
                        {weights.values, weights.exponents + 4 * first}, device, composer);
    }
    composer.append(select_product({.type = f16,
                                    .left_row_count = shape.token_count,
                                    .right_row_count = row_count,
                                    .depth = shape.depth,
                                    .output_stride = shape.row_count},
                                   device),
                    {tokens.values, weights.values}, Location::output() + 4 * first);
  }

  const kernels::RescaleProducts rescale{.token_count = shape.token_count,
                                         .row_count = shape.row_count};
  composer.append_launch(make_grid_for_items(device, rescale.get_item_count()), rescale,
                         [=](auto& bound, const OperandPointers& pointers) {
                           bound.products = pointers.get_output<float>();
                           bound.token_exponents = tokens.exponents.resolve<int32_t>(pointers);
                           if (converts_weights)
                             bound.row_exponents = weights.exponents.resolve<int32_t>(pointers);
                         });
  return std::move(composer).finish(Precision::ieee, OperandRounding::scaled_f16);
}

}  // namespace

KernelSelection select_scaled_f16_linear(const KernelRequest& request, const DeviceInfo& device) {
  const Thresholds& thresholds = device.features.thresholds;
  const bool prefers_pairs =
      request.inputs[1].element == bf16 && device.features.has(Feature::ampere_mma);
  const int64_t min_token_count = prefers_pairs ? thresholds.min_bf16_converting_token_count
                                                : thresholds.min_rounding_token_count;
  if (const auto rejection = find_rejection(request, device, min_token_count)) return *rejection;
  return select_f16_linear(request, device, select_16_bit_product);
}

KernelSelection select_dequantizing_linear(const KernelRequest& request, const DeviceInfo& device) {
  const int64_t min_token_count = device.features.thresholds.min_dequantizing_token_count;
  if (const auto rejection = find_rejection(request, device, min_token_count)) return *rejection;
  // Without cuBLASLt, the integer kernels are faster than Temper's own f16 kernels.
  return select_f16_linear(request, device, select_row_product);
}

// The two terms count as twice the tokens in one product, which reads the weights once.
KernelSelection select_bf16_pair_linear(const KernelRequest& request, const DeviceInfo& device) {
  const int64_t min_token_count = device.features.thresholds.min_rounding_token_count;
  if (const auto rejection = find_rejection(request, device, min_token_count)) return *rejection;
  if (request.inputs[1].element != bf16) return RejectionReason{"requires bf16 weights"};

  const LinearShape shape(request);
  PlanComposer composer;
  const kernels::SplitIntoBf16Pairs split{.value_count = shape.token_count * shape.depth};
  const Location terms = composer.allocate(2 * sizeof(BFloat16) * split.value_count);
  composer.append_launch(make_grid_for_items(device, split.value_count / 4), split,
                         [terms](auto& bound, const OperandPointers& pointers) {
                           bound.x = pointers.get_input<float>(0);
                           bound.terms = terms.resolve<BFloat16>(pointers);
                         });

  const Location products = composer.allocate(2 * request.output.get_size_bytes());
  composer.append(select_16_bit_product({.type = bf16,
                                         .left_row_count = 2 * shape.token_count,
                                         .right_row_count = shape.row_count,
                                         .depth = shape.depth},
                                        device),
                  {terms, kWeights}, products);

  Layout low_products = request.output;
  low_products.offset = request.output.get_element_count();
  composer.append(
      select_kernel(
          {.op = Op::add, .inputs = {request.output, low_products}, .output = request.output},
          device),
      {products, products + static_cast<int64_t>(low_products.get_offset_bytes())},
      Location::output());
  return std::move(composer).finish(Precision::ieee, OperandRounding::bf16_pair);
}

}  // namespace temper::gpu::selectors
