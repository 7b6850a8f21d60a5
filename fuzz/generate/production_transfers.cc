// The rule for large copies between devices. Each tensor is stored on one device, and another reads
// one of its columns. The entire tensor is copied, but almost nothing is computed, so a simulated
// GPU affords as many bytes as a real one.

#include "fuzz/generate/production_graphs.h"

namespace temper::fuzz {
namespace {

// Adds from `min_count` to `max_count` tensors of one shape, all copied in one direction.
void add_transfers(const ProductionContext& context, int64_t min_count, int64_t max_count) {
  // Buffers for copies have megabytes, so smaller cases all take the same path.
  constexpr double kBudgetFactor = 4;
  constexpr double kCostPerTensor = 150'000;
  constexpr double kCostPerElement = 10;
  GraphBuilder& builder = context.builder;
  Random& random = builder.get_random();
  int64_t tensor_count = 1;
  int64_t row_count = 1;
  int64_t width = 1;
  draw_extents(random,
               {{&tensor_count, &RealExtents::kSmallCounts, max_count, 1, min_count},
                {&row_count, &RealExtents::kTokenCounts, 4200, 1, 16},
                {&width, &RealExtents::kHiddenSizes, 1 << 15, 1, 1024}},
               kBudgetFactor * context.budget, [&] {
                 const double row_cost =
                     context.costs.value + multiply_extents(width, kCostPerElement);
                 return multiply_extents(tensor_count,
                                         kCostPerTensor + multiply_extents(row_count, row_cost));
               });
  const auto draw_gpu = [&] { return pin_to_gpu(static_cast<int32_t>(random.next_below(3))); };
  const bool is_upload = random.next_bool(0.5);
  const Pin destination = is_upload || random.next_bool(0.3) ? draw_gpu() : Pin::host;
  // One output, since a download between two uploads would synchronize the stream.
  std::optional<Value> total;
  for (int64_t index = 0; index < tensor_count; ++index) {
    const TensorType type{ElementType::f32, {row_count, width}};
    const Value tensor = builder.add_leaf(is_upload ? Op::input : Op::state, type, Fill::integers);
    if (!is_upload) builder.get_node(tensor).device = draw_gpu();
    const Value column =
        builder.add_slice(tensor, {0, random.next_in_range(0, width - 1)}, {row_count, 1});
    total = builder.add_op(Op::add, {total.value_or(column), column}, column);
    builder.get_node(*total).device = destination;
  }
}

}  // namespace

void add_large_transfers(const ProductionContext& context) {
  add_transfers(context, 8, 300);
  add_transfers(context, 1, 1);
}

}  // namespace temper::fuzz
