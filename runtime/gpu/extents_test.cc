// Every kernel on tensors of more than 2^32 values, and grids of far more than 65,535 blocks.
//
// A small test case is placed at the end of one very long axis, and only the last blocks of the
// grid run. The rest of each tensor stays unwritten, so the simulator reports any index that
// overflows.
#include <gmock/gmock.h>

#include <set>

#include "runtime/gpu/dispatch/launch_plan.h"
#include "runtime/gpu/gpu_stream.h"
#include "runtime/gpu/sim/machine.h"
#include "runtime/gpu/testing.h"
#include "runtime/gpu/weight_packing.h"

namespace temper::gpu::testing {
namespace {

using enum ElementType;

constexpr int kNotExtended = -1;

struct ExtendedCase {
  KernelTestCase test_case;
  std::vector<int> extended_axes;  // For each input: the axis to extend, or kNotExtended.
  int log2_prefix_size;  // The test case's entries are preceded by 2^log2_prefix_size entries.
  // The input that contains indices into the extended axis, and the index stride of one entry.
  std::optional<std::pair<size_t, int64_t>> index_input;

  int64_t get_prefix_size() const { return int64_t{1} << log2_prefix_size; }

  KernelRequest make_request() const {
    KernelTestCase large_case = test_case;
    for (size_t input = 0; input < extended_axes.size(); ++input) {
      TensorType type = test_case.inputs[input].layout;
      if (extended_axes[input] != kNotExtended)
        type.shape[extended_axes[input]] += get_prefix_size();
      large_case.inputs[input].layout = Layout::make_contiguous(type);
    }
    return large_case.make_request();
  }

  reference::Tensor make_input(size_t index) const {
    const reference::Tensor& tensor = test_case.inputs[index].tensor;
    if (!index_input || index_input->first != index) return tensor;
    std::vector<double> values = reference::decode(tensor);
    for (double& value : values)
      value += static_cast<double>(get_prefix_size() * index_input->second);
    return reference::encode(tensor.type, values);
  }
};

TensorType get_packed_type(const TensorType& matrix) {
  return {i32,
          {static_cast<int64_t>(get_packed_bytes(flatten_to_matrix(matrix)) / sizeof(int32_t))}};
}

// Prefixes are complete tiles, so the result is the suffix of the packed extended matrix.
reference::Tensor pack_as_words(const reference::Tensor& matrix) {
  reference::Tensor packed{
      get_packed_type(matrix.type),
      std::vector<std::byte>(get_packed_bytes(flatten_to_matrix(matrix.type)))};
  pack_tiles(flatten_to_matrix(matrix.type), matrix.bytes.data(), 0, packed.bytes);
  return packed;
}

class LastBlocksRunner {
 public:
  explicit LastBlocksRunner(const sim::DeviceModel& device_model)
      : machine_({device_model}, std::nullopt) {}
  LastBlocksRunner(const LastBlocksRunner&) = delete;
  ~LastBlocksRunner() { machine_.destroy_stream(stream_); }

  // Runs the last blocks of `large_plan` and returns their output. `small_plan` and `large_plan`
  // are the same kernel's plans for the original and the extended case.
  reference::Tensor run(const ExtendedCase& extended_case, const LaunchPlan& small_plan,
                        const LaunchPlan& large_plan) {
    const KernelRequest request = extended_case.make_request();
    OperandPointers pointers;
    for (size_t index = 0; index < request.inputs.size(); ++index) {
      reference::Tensor input = extended_case.make_input(index);
      TensorType full_type = request.inputs[index];
      if (extended_case.test_case.is_weights(index) && !is_float(full_type.element)) {
        input = pack_as_words(input);
        full_type = get_packed_type(full_type);
      }
      pointers.inputs[index] = machine_.allocate(0, full_type.get_size_bytes());
      copy_suffix(input, full_type, pointers.inputs[index], sim::Access::write);
    }
    machine_.synchronize(stream_);
    pointers.output = request.op == Op::cache_write
                          ? pointers.inputs[0]
                          : machine_.allocate(0, request.output.get_size_bytes());
    if (large_plan.workspace_bytes > 0)
      pointers.workspace = machine_.allocate(0, large_plan.workspace_bytes);

    for (size_t step = 0; step < large_plan.steps.size(); ++step) {
      const auto launch = std::get<KernelLaunch>(large_plan.steps[step](pointers));
      const int64_t block_count =
          std::get<KernelLaunch>(small_plan.steps[step](pointers)).grid.block_count;
      machine_.enqueue(stream_, large_plan.name, [&](sim::LaunchContext& context) {
        run_launch(context, launch, static_cast<int>(launch.grid.block_count - block_count));
      });
    }
    const TensorType type = extended_case.test_case.make_request().output;
    reference::Tensor output{type, std::vector<std::byte>(type.get_size_bytes())};
    copy_suffix(output, request.output, pointers.output, sim::Access::read);
    machine_.synchronize(stream_);
    return output;
  }

 private:
  // Copies `suffix` to or from the end of the one axis on which `full_type` is longer.
  void copy_suffix(reference::Tensor& suffix, const TensorType& full_type, std::byte* memory,
                   sim::Access access) {
    const Extents& shape = suffix.type.shape;
    const size_t axis = std::ranges::mismatch(shape, full_type.shape).in1 - shape.begin();
    const size_t run_count = axis == shape.size() ? 1 : shape.first(axis).get_product();
    const size_t bytes = suffix.bytes.size() / run_count;
    machine_.enqueue(stream_, "a copy", [&](sim::LaunchContext& context) {
      for (size_t run_index = 0; run_index < run_count; ++run_index) {
        const std::byte* address =
            memory + (run_index + 1) * (full_type.get_size_bytes() / run_count) - bytes;
        std::byte* destination =
            context.memory.access_bytes(context.accessor, 0, address, bytes, access);
        std::byte* source = &suffix.bytes[run_index * bytes];
        if (access == sim::Access::read) std::swap(destination, source);
        std::memcpy(destination, source, bytes);
      }
    });
  }

  sim::Machine machine_;
  DriverStream* stream_ = machine_.create_stream(0);
};

void add_elementwise_cases(std::vector<ExtendedCase>& test_cases) {
  const Operand x = make_random_operand(f32, {3, 32});
  const Operand norm_weight = make_random_operand(f32, {32}, 2);
  test_cases.push_back({{Op::add, {x, norm_weight}}, {0, kNotExtended}, 27});
  test_cases.push_back({{Op::cast, {x}, {.type = q8_activation}}, {0}, 27});
  test_cases.push_back({{Op::softmax, {x}}, {0}, 27});
  test_cases.push_back({{Op::softmax, {make_random_operand(f16, {3, 2})}}, {0}, 32});
  test_cases.push_back({{Op::layer_norm, {x, norm_weight, norm_weight}, {.epsilon = 1e-5F}},
                        {0, kNotExtended, kNotExtended},
                        27});
  test_cases.push_back(
      {{Op::rope, {make_random_operand(f32, {3, 1, 8}), make_random_operand(f32, {3, 4, 2}, 2)}},
       {0, 0},
       29});
  for (const ElementType type : {f16, q4_0}) {
    const KernelTestCase gather{
        Op::gather, {make_random_operand(type, {3, 32}), make_operand({i32, {2}}, {2, 0})}};
    test_cases.push_back({gather, {kNotExtended, 0}, 27});
    test_cases.push_back({gather, {0, kNotExtended}, 27, {{1, 1}}});
  }
}

void add_matmul_cases(std::vector<ExtendedCase>& test_cases) {
  for (const auto& [type, precision] : {std::pair{f32, Precision::tf32},
                                        {f32, Precision::tf32x3},
                                        {f16, Precision::ieee},
                                        {bf16, Precision::ieee}}) {
    const KernelTestCase batched_case{
        Op::dot,
        {make_random_operand(type, {2, 6, 32}), make_random_operand(type, {2, 32, 6}, 2)},
        {},
        precision};
    test_cases.push_back({batched_case, {0, 0}, 27});
    const KernelTestCase wide_case{
        Op::dot,
        {make_random_operand(type, {6, 5}), make_random_operand(type, {5, 6}, 2)},
        {},
        precision};
    test_cases.push_back({wide_case, {kNotExtended, 1}, 32});
  }
  test_cases.push_back(
      {{Op::linear, {make_random_operand(f32, {3, 64}), make_random_operand(f16, {9, 64}, 2)}},
       {kNotExtended, 0},
       30});
  test_cases.push_back(
      {{Op::linear,
        {make_random_operand(q8_activation, {5, 64}), make_random_operand(q4_0, {6, 64}, 2)}},
       {kNotExtended, 0},
       31});
}

void add_tensor_op_cases(std::vector<ExtendedCase>& test_cases) {
  const Operand x = make_random_operand(f32, {3, 32});
  test_cases.push_back({{Op::sum, {x}, {.axes = {1}}}, {0}, 27});
  test_cases.push_back({{Op::top_k, {x}, {.k = 4}}, {0}, 27});
  const Operand keys = make_random_operand(f32, {2, 2, 2, 16}, 2);
  test_cases.push_back(
      {{Op::dense_attention, {make_random_operand(f32, {2, 2, 2, 16}), keys, keys}},
       {0, 0, 0},
       27});
  for (const auto& [x_type, type] : {std::pair{f32, f16}, {q8_activation, q4_0}}) {
    const KernelTestCase experts{
        Op::indexed_linear,
        {make_random_operand(x_type, {2, 64}), make_random_operand(type, {2, 16, 64}, 2),
         make_operand({i32, {2, 1}}, {1, 0})}};
    test_cases.push_back({experts, {kNotExtended, 0, kNotExtended}, 23, {{2, 1}}});
  }
}

void add_cache_cases(std::vector<ExtendedCase>& test_cases) {
  for (const ElementType type : {f16, q8_0}) {
    const Operand cache = make_random_operand(type, {4, 1, 32, 32}, 2);
    const KernelTestCase write{
        Op::cache_write,
        {cache, make_random_operand(f32, {2, 1, 32}), make_operand({i32, {2}}, {99, 3})}};
    test_cases.push_back({write, {0, kNotExtended, kNotExtended}, 22, {{2, 32}}});
    const auto make_attention_case = [&](const std::vector<double>& table) {
      const Operand tables = make_operand({i32, {1, std::ssize(table)}}, table);
      const Operand ranges = make_operand({i32, {1, 3}}, {0, 20, 50});
      return KernelTestCase{Op::attention,
                            {make_random_operand(f32, {1, 16, 32}), cache, cache, tables, ranges},
                            {.scale = 0.2F}};
    };
    test_cases.push_back({make_attention_case({3, 1, 0, 2}),
                          {kNotExtended, 0, 0, kNotExtended, kNotExtended},
                          22,
                          {{3, 1}}});
    KernelTestCase prompt = make_attention_case({3, 1});
    prompt.inputs[0] = make_random_operand(f32, {33, 1, 32});
    std::vector<double> ranges;
    for (int end = 20; end < 53; ++end)
      ranges.insert(ranges.end(), {0, 10, static_cast<double>(end)});
    prompt.inputs[4] = make_operand({i32, {33, 3}}, ranges);
    test_cases.push_back({prompt, {kNotExtended, 0, 0, kNotExtended, kNotExtended}, 22, {{3, 1}}});
    test_cases.push_back(
        {make_attention_case({3, 1}), {0, kNotExtended, kNotExtended, kNotExtended, 0}, 23});
  }
}

TEST(Extents, EveryKernelIndexesBeyond32Bits) {
  std::vector<ExtendedCase> test_cases;
  add_elementwise_cases(test_cases);
  add_matmul_cases(test_cases);
  add_tensor_op_cases(test_cases);
  add_cache_cases(test_cases);
  std::set<std::string_view> kernels;
  for (const std::string_view name : {"7.0", "13.0"}) {
    sim::DeviceModel device_model = sim::find_device_model(name).value();
    device_model.memory_bytes = uint64_t{1} << 40;
    const GpuDevice device = open_simulated_gpu(device_model);
    Features features = device.get_features();
    features.thresholds.min_small_dot_batch_count = 1;
    features.max_block_count = INT32_MAX;  // So that each block processes one item.
    const DeviceInfo device_info{features, device.get_driver()};
    for (const ExtendedCase& extended_case : test_cases) {
      const KernelRequest request = extended_case.make_request();
      int64_t max_value_count = request.output.get_element_count();
      for (const Layout& input : request.inputs)
        max_value_count = std::max(max_value_count, input.get_element_count());
      EXPECT_GT(max_value_count, int64_t{1} << 32) << extended_case.test_case.describe();

      const std::vector<LaunchPlan> plans = find_applicable_kernels(request, device_info);
      for (const LaunchPlan& small_plan :
           find_applicable_kernels(extended_case.test_case.make_request(), device_info)) {
        const auto large_plan = std::ranges::find(plans, small_plan.name, &LaunchPlan::name);
        if (large_plan == plans.end()) continue;  // The kernel is for few tokens only.
        const KernelInfo info = GpuKernel(*large_plan).get_info();
        check_kernel(extended_case.test_case, device_model.name, [&] {
          return KernelResult{
              info, LastBlocksRunner(device_model).run(extended_case, small_plan, *large_plan)};
        });
        kernels.insert(small_plan.name);
      }
    }
  }
  for (const std::string_view name : get_kernel_names()) {
    // The plans that are left out consist of several launches over different axes.
    EXPECT_NE(kernels.contains(name),
              name.find("cublaslt") != std::string_view::npos || name.starts_with("linear_"))
        << name;
  }
}

TEST(Extents, CublasLtIsSelectedOnlyWithinItsIntegerLimits) {
  const GpuDevice device = open_simulated_gpu("9.0");
  const auto get_kernel_name = [&](int64_t batch_count, int64_t row_count) {
    const KernelRequest request{
        .op = Op::dot,
        .inputs = {Layout::make_contiguous({f16, {batch_count, row_count, 64}}),
                   Layout::make_contiguous({f16, {batch_count, 64, 64}})},
        .output = Layout::make_contiguous({f32, {batch_count, row_count, 64}})};
    return device.prepare(request)->get_info().name;
  };
  EXPECT_EQ(get_kernel_name(65535, 64), "dot_cublaslt_wgmma");
  EXPECT_EQ(get_kernel_name(65536, 64), "dot_small_batched");
  EXPECT_EQ(get_kernel_name(1, int64_t{1} << 31), "dot_mma_m16n8k16_f16");
}

}  // namespace
}  // namespace temper::gpu::testing
