// Every op, type, precision and rank, on every capability.
#include <gmock/gmock.h>

#include <set>

#include "runtime/gpu/testing.h"

namespace temper::gpu::testing {
namespace {

using enum ElementType;
using TestCases = std::vector<KernelTestCase>;

constexpr ElementType kFloatTypes[] = {f32, f16, bf16};
constexpr ElementType kScalarTypes[] = {f32, f16, bf16, f8_e4m3, f8_e5m2, i32, boolean};

// Every target of CUDA 12.9 and 13, a 7.5 GPU without tensor cores, and some nonexistent
// capabilities.
constexpr std::string_view kDeviceNames[] = {
    "5.0",  "5.2",  "5.3",  "6.0",     "6.1", "6.2", "7.0",  "7.2",  "7.5",
    "8.0",  "8.6",  "8.7",  "8.8",     "8.9", "9.0", "10.0", "10.1", "10.3",
    "11.0", "12.0", "12.1", "gtx1660", "2.0", "3.5", "9.5",  "13.0", "99.9"};

// Returns a shape of `rank` axes that ends in `tail`, with small leading extents.
Extents make_shape(size_t rank, const Extents& tail) {
  Extents shape;
  for (size_t axis = tail.size(); axis < rank; ++axis)
    shape.push_back(axis == 2 || axis == rank - 1 ? 2 : 1);
  for (size_t axis = tail.size() - std::min(rank, tail.size()); axis < tail.size(); ++axis)
    shape.push_back(tail[axis]);
  return shape;
}

// Adds `test_case` unless its op rejects its types.
void add_if_valid(TestCases& test_cases, KernelTestCase test_case) {
  if (capture_error([&] { test_case.make_request(); }) == "no error")
    test_cases.push_back(std::move(test_case));
}

void add_elementwise_cases(TestCases& test_cases, ElementType type, size_t rank) {
  for (const int64_t width : {5, 8}) {
    const Operand x = make_random_operand(type, make_shape(rank, {3, width}));
    const Extents row_shape = make_shape(std::min<size_t>(rank, 1), {width});
    const Operand row = make_random_operand(type, row_shape, 2);
    const std::vector<Operand> inputs_by_arity[] = {
        {}, {x}, {x, row}, {make_random_operand(boolean, row_shape, 3), x, row}};
    for (auto index = static_cast<uint8_t>(Op::add); Op{index} <= Op::gelu_erf; ++index) {
      add_if_valid(test_cases, {Op{index}, inputs_by_arity[get_definition(Op{index}).arity]});
    }
    for (const ElementType output_type : kScalarTypes)
      test_cases.push_back({Op::cast, {x}, {.type = output_type}});
  }
}

void add_axis_cases(TestCases& test_cases, ElementType type, size_t rank) {
  for (const int64_t width : {3, 37}) {
    const Operand x = make_random_operand(type, make_shape(rank, {2, width}));
    for (const int64_t axis : {0, -1}) {
      for (const Op op : {Op::sum, Op::mean, Op::max})
        test_cases.push_back({op, {x}, {.axes = {axis}}});
      test_cases.push_back({Op::cumsum, {x}, {.axis = axis}});
      test_cases.push_back(
          {Op::concat, {x, make_random_operand(type, x.layout.shape, 2)}, {.axis = axis}});
    }
    test_cases.push_back({Op::top_k, {x}, {.k = 3}});
    Extents index_shape = x.layout.shape;
    for (size_t axis = 0; axis < rank; ++axis) index_shape[axis] = axis + 1 < rank ? 1 : 4;
    test_cases.push_back(
        {Op::take_along_axis, {x, make_operand({i32, index_shape}, {2, -1, 37, 0})}, {.axis = -1}});
  }
}

void add_dense_attention_cases(TestCases& test_cases, ElementType type, size_t rank) {
  const int64_t head_dim = rank % 2 == 0 ? 16 : 3;
  const Operand queries = make_random_operand(type, make_shape(rank, {4, 2, head_dim}));
  const Operand keys = make_random_operand(type, make_shape(rank, {2, 5, head_dim}), 2);
  const Operand values = make_random_operand(type, make_shape(rank, {2, 5, 6}), 3);
  const Operand sinks = make_random_operand(f32, {rank > 2 ? 4 : 1});
  test_cases.push_back(
      {Op::dense_attention,
       {queries, keys, values, make_random_operand(rank > 3 ? boolean : type, {2, 5}), sinks},
       {.scale = 0.3F, .softcap = rank > 2 ? 2.0F : 0}});
}

void add_row_reduction_cases(TestCases& test_cases, size_t rank) {
  for (const int64_t width : {3, 37}) {
    const Extents shape = make_shape(rank, {2, width});
    const Operand norm_weight = make_random_operand(f32, {width}, 2);
    for (const ElementType type : kFloatTypes)
      test_cases.push_back({Op::softmax, {make_random_operand(type, shape)}});
    test_cases.push_back(
        {Op::rms_norm, {make_random_operand(f32, shape), norm_weight}, {.epsilon = 1e-5F}});
    test_cases.push_back(
        {Op::layer_norm,
         {make_random_operand(f32, shape), norm_weight, make_random_operand(f32, {width}, 3)},
         {.epsilon = 1e-5F}});
  }
  test_cases.push_back(
      {Op::cast, {make_random_operand(f32, make_shape(rank, {2, 64}))}, {.type = q8_activation}});
  test_cases.push_back(
      {Op::cast, {make_random_operand(i32, make_shape(rank, {2, 3}))}, {.type = i32}});
}

void add_dot_cases(TestCases& test_cases, ElementType type, Precision precision) {
  for (size_t rank = 1; rank <= kMaxRank; ++rank) {
    const Extents right =
        rank == 1 ? Extents{35} : make_shape(std::max<size_t>(rank - rank % 2, 2), {35, 7});
    test_cases.push_back({Op::dot,
                          {make_random_operand(type, make_shape(rank, {9, 35})),
                           make_random_operand(type, right, 2)},
                          {},
                          precision});
  }
  test_cases.push_back(
      {Op::dot,
       {make_random_operand(type, {64, 64}), make_random_operand(type, {64, 64}, 2)},
       {},
       precision});
}

void add_weight_cases(TestCases& test_cases, ElementType type) {
  const Operand weights = make_random_operand(type, {9, 256}, 2);
  test_cases.push_back({Op::gather, {weights, make_operand({i32, {4}}, {8, 0, 9, -1})}});
  for (const int64_t row_count : {3, 16}) {
    test_cases.push_back({Op::indexed_linear,
                          {make_random_operand(is_float(type) ? f32 : q8_activation, {2, 256}),
                           make_random_operand(type, {2, row_count, 256}, 2),
                           make_operand({i32, {2, 2}}, {1, 0, 2, 1})}});
  }
  for (const Extents& shape : {Extents{256}, Extents{2, 3, 256}}) {
    test_cases.push_back(
        {Op::linear, {make_random_operand(is_float(type) ? f32 : q8_activation, shape), weights}});
    if (type == f16 || type == bf16)
      test_cases.push_back({Op::linear, {make_random_operand(type, shape), weights}});
  }
}

void add_cache_cases(TestCases& test_cases, ElementType type) {
  const Operand keys = make_random_operand(type, {5, 1, 32, 32}, 2);
  const Operand values = make_random_operand(type, {5, 1, 32, 32}, 3);
  const Operand ranges = make_operand({i32, {2, 3}}, {0, 30, 40, 0, 31, 41});
  test_cases.push_back(
      {Op::cache_write,
       {keys, make_random_operand(f32, {3, 1, 32}), make_operand({i32, {3}}, {40, -1, 40})}});
  for (const Operand& table :
       {make_operand({i32, {1, 2}}, {4, 1}), make_operand({i32, {1, 4}}, {3, 1, 0, 2})}) {
    test_cases.push_back({Op::attention,
                          {make_random_operand(f32, {2, 2, 32}), keys, values, table, ranges},
                          {.scale = 0.2F}});
    test_cases.push_back(test_cases.back());
    test_cases.back().inputs.push_back(make_random_operand(f32, {2}));
    test_cases.back().attributes.softcap = 1.5F;
  }
}

// The smallest requests that reach the kernels for prompts and for batches of matrices.
void add_prefill_cases(TestCases& test_cases) {
  for (const ElementType type : kFloatTypes) {
    test_cases.push_back(
        {Op::linear, {make_random_operand(f32, {33, 64}), make_random_operand(type, {9, 64}, 2)}});
    test_cases.push_back(
        {Op::dot, {make_random_operand(type, {8, 5, 7}), make_random_operand(type, {8, 7, 6}, 2)}});
  }
  test_cases.push_back(
      {Op::linear,
       {make_random_operand(q8_activation, {128, 64}), make_random_operand(q4_0, {8, 64}, 2)}});
  const Operand cache = make_random_operand(f16, {1, 1, 4, 16}, 2);
  std::vector<double> ranges(size_t{33} * 3);
  for (size_t end = 2; end < ranges.size(); end += 3) ranges[end] = 3;
  test_cases.push_back({Op::attention,
                        {make_random_operand(f32, {33, 1, 16}), cache, cache,
                         make_operand({i32, {1, 1}}, {0}), make_operand({i32, {33, 3}}, ranges)}});
  test_cases.push_back(
      {Op::rope, {make_random_operand(f32, {3, 2, 8}), make_random_operand(f32, {3, 4, 2}, 2)}});
}

TestCases make_test_cases() {
  TestCases test_cases;
  add_prefill_cases(test_cases);
  for (size_t rank = 0; rank <= kMaxRank; ++rank) {
    for (const ElementType type : kScalarTypes) {
      // Types and ranks are independent in these kernels, so not every type takes every rank.
      const bool is_covered = type == f32 || rank == 2 || rank == 3;
      if (is_covered || is_float(type)) add_elementwise_cases(test_cases, type, rank);
      if (!is_covered) continue;
      if (rank > 0) add_axis_cases(test_cases, type, rank);
      if (rank > 1 && is_any_float(type)) add_dense_attention_cases(test_cases, type, rank);
    }
    if (rank > 0) add_row_reduction_cases(test_cases, rank);
  }
  for (const ElementType type : kFloatTypes) {
    for (const Precision precision : {Precision::ieee, Precision::tf32, Precision::tf32x3})
      add_dot_cases(test_cases, type, precision);
  }
  for (const ElementType type : {f8_e4m3, f8_e5m2}) {
    add_dot_cases(test_cases, type, Precision::ieee);
    test_cases.push_back({Op::softmax, {make_random_operand(type, {2, 37})}});
  }
  for (const ElementType type : get_weight_types()) add_weight_cases(test_cases, type);
  test_cases.push_back(
      {Op::linear,
       {make_random_operand(q8_activation, {33, 32}), make_random_operand(q4_0, {7, 32}, 2)}});
  for (const ElementType type : {f32, f16, bf16, q8_0}) add_cache_cases(test_cases, type);
  const Operand narrow_cache = make_random_operand(f16, {1, 1, 4, 6}, 2);
  test_cases.push_back(
      {Op::attention,
       {make_random_operand(f32, {1, 1, 6}), narrow_cache, narrow_cache,
        make_operand({i32, {1, 1}}, {0}), make_operand({i32, {1, 3}}, {0, 0, 3})}});
  for (const RopePairing pairing : {RopePairing::adjacent, RopePairing::halves}) {
    test_cases.push_back(
        {Op::rope,
         {make_random_operand(f32, {3, 2, 9}), make_random_operand(f32, {3, 3, 2}, 2)},
         {.pairing = pairing}});
  }
  return test_cases;
}

class Table : public ::testing::TestWithParam<std::string_view> {};

TEST_P(Table, EveryCaseRunsOnTheGpuAndPasses) {
  GpuDevice device = open_simulated_gpu(GetParam());
  const TestCases table = make_test_cases();
  for (const KernelTestCase& test_case : table) check_kernel(device, test_case);
  RecordProperty("cells", static_cast<int>(table.size()));
}

INSTANTIATE_TEST_SUITE_P(Gpus, Table, ::testing::ValuesIn(kDeviceNames));

TEST(TableCovers, EveryOpAndEveryListedKernel) {
  std::set<Op> ops;
  std::set<std::string> selected_kernels;
  TestCases table = make_test_cases();
  // Too slow to simulate on every GPU, so prefill_test.cc runs it.
  const Operand large_matrix = make_random_operand(f32, {128, 128});
  table.push_back({Op::dot, {large_matrix, large_matrix}, {}, Precision::tf32x3});
  for (const std::string_view device_name : kDeviceNames) {
    const GpuDevice device = open_simulated_gpu(device_name);
    for (const KernelTestCase& test_case : table) {
      ops.insert(test_case.op);
      selected_kernels.insert(device.prepare(test_case.make_request())->get_info().name);
    }
  }
  EXPECT_THAT(selected_kernels, ::testing::UnorderedElementsAreArray(get_kernel_names()));
  for (int index = 0; index <= static_cast<int>(kLastOp); ++index) {
    const auto op = static_cast<Op>(index);
    const OpKind kind = get_definition(op).kind;
    EXPECT_EQ(ops.contains(op), kind != OpKind::leaf && kind != OpKind::view) << get_name(op);
  }
}

TEST(TableCovers, EachPortableKernelHasItsOwnFamily) {
  const GpuDevice device = open_simulated_gpu("2.0");
  std::set<std::string_view> families;
  for (const KernelTestCase& test_case : make_test_cases()) {
    const KernelInfo kernel = device.prepare(test_case.make_request())->get_info();
    EXPECT_EQ(kernel.family.empty(), kernel.name != "portable") << kernel.name;
    if (!kernel.family.empty()) families.insert(kernel.family);
  }
  EXPECT_THAT(families, ::testing::UnorderedElementsAreArray(get_family_names()));
}

TEST(TableCovers, NewGpusWithOlderCompiledArchitectures) {
  const TestCases table = make_test_cases();
  for (const Capability compiled_capability :
       {Capability{5, 2}, Capability{7, 0}, Capability{7, 5}}) {
    sim::DeviceModel device_model = sim::find_device_model("9.0").value();
    device_model.compiled_capability = compiled_capability;
    GpuDevice device = open_simulated_gpu(device_model);
    for (const KernelTestCase& test_case : table) {
      if (test_case.op == Op::dot || test_case.op == Op::linear) check_kernel(device, test_case);
    }
  }
}

}  // namespace
}  // namespace temper::gpu::testing
