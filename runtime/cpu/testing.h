// Helpers for the CPU tests: seeded tensors, and a check of one op against the reference.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <limits>
#include <vector>

#include "reference/check_output.h"
#include "runtime/base/random.h"
#include "runtime/cpu/cpu_device.h"
#include "runtime/graph/persistent_tensor.h"
#include "runtime/graph/visit_type.h"

namespace temper::cpu {

using reference::Tensor;

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
inline constexpr ElementType kFloatTypes[] = {ElementType::f32, ElementType::f16,
                                              ElementType::bf16};

// The layout of an input in device memory.
enum class Storage { contiguous, reversed_axes, padded, weights };

struct Input {
  Input(Tensor values, Storage storage_kind = Storage::contiguous)
      : tensor(std::move(values)), storage(storage_kind) {}

  Tensor tensor;
  Storage storage;
};

// Runs for every instruction set of this processor.
class KernelTest : public testing::TestWithParam<InstructionSet> {
 protected:
  Tensor make_normal_tensor(ElementType type, const Extents& shape, double scale = 1) {
    return generate_tensor({type, shape}, [&] { return scale * random_.next_normal(); });
  }

  Tensor make_special_value_tensor(ElementType type, const Extents& shape,
                                   double special_fraction) {
    constexpr double kSpecials[] = {0,     -0.0,   kInfinity, -kInfinity, kNan,  1e-40, -6e-8,
                                    65504, -65520, 3.4e38,    -1e30,      -88.5, 88.5,  -87.5};
    return generate_tensor({type, shape}, [&] {
      return random_.next_bool(special_fraction) ? random_.choose(kSpecials)
                                                 : random_.next_normal();
    });
  }

  static Tensor make_i32_tensor(const Extents& shape, const std::vector<double>& values) {
    return reference::encode({ElementType::i32, shape}, values);
  }

  // Blocks have random codes and group scales or, if `byte` is given, all their bytes equal to it.
  Tensor make_weights(ElementType type, const Extents& shape, std::optional<uint8_t> byte = {}) {
    if (is_float(type)) return make_normal_tensor(type, shape);
    Tensor matrix{{type, shape}};
    matrix.bytes.resize(matrix.type.get_size_bytes());
    for (std::byte& value : matrix.bytes) value = std::byte{byte.value_or(random_.next())};
    const auto make_scale = [&] {
      return from_float<Float16>(static_cast<float>(random_.next_normal()));
    };
    visit_quantized(type, [&]<class Block>(std::type_identity<Block>) {
      for (Block& block : std::span(reinterpret_cast<Block*>(matrix.bytes.data()),
                                    matrix.bytes.size() / sizeof(Block))) {
        block.scale = from_float<decltype(Block::scale)>(to_float(make_scale()));
        if constexpr (Block::kHasMinimum) block.minimum = make_scale();
      }
    });
    return matrix;
  }

  // Runs `op` and returns its output. Expects it to pass the reference check, and to have the same
  // bits with one and three threads and with partly packed weights.
  Tensor check_op(Op op, const std::vector<Input>& inputs, const Attributes& attributes = {}) {
    const Tensor output = run_op(*serial_, op, inputs, attributes);
    std::string types;
    std::vector<reference::TensorRef> references;
    for (const Input& input : inputs) {
      references.push_back(input.tensor);
      types += " " + to_string(input.tensor.type);
    }
    const reference::Verdict verdict =
        reference::check_output(op, attributes, references, kernel_, output);
    EXPECT_TRUE(verdict.passed()) << kernel_.name << types << ": " << verdict.mismatch->message;
    EXPECT_TRUE(run_op(*threaded_, op, inputs, attributes).bytes == output.bytes)
        << kernel_.name << types << " depends on the number of threads";
    if (std::ranges::count(inputs, Storage::weights, &Input::storage) == 0) return output;
    for (const int64_t packed_rows : {int64_t{0}, kCpuPackingRowCount}) {
      EXPECT_TRUE(run_op(*threaded_, op, inputs, attributes, packed_rows).bytes == output.bytes)
          << kernel_.name << types << " differs with " << packed_rows << " rows packed";
    }
    return output;
  }

  // Makes later runs use `thread_count` threads instead of three.
  void set_thread_count(size_t thread_count) {
    threaded_ = open_cpu_device({thread_count, GetParam()});
  }

  // Runs `op` on three threads, without checking its output.
  Tensor run_unchecked(Op op, const std::vector<Input>& inputs, const Attributes& attributes) {
    return run_op(*threaded_, op, inputs, attributes);
  }

  Random random_{2027};
  KernelInfo kernel_;  // The last kernel that ran.

 private:
  template <class Source>
  static Tensor generate_tensor(const TensorType& type, const Source& next) {
    std::vector<double> values(type.get_element_count());
    for (double& value : values) value = next();
    return reference::encode(type, values);
  }

  // All bits set is a NaN in every float type.
  static DeviceMemory allocate_poisoned(Device& device, size_t bytes) {
    DeviceMemory memory(device, bytes);
    std::fill_n(memory.get(), bytes, std::byte{0xff});
    return memory;
  }

  // A scalar tensor is misaligned by one element, and ends at the end of its allocation.
  static DeviceMemory upload_input(Device& device, const Input& input, Layout& layout) {
    const auto& [type, bytes] = input.tensor;
    layout = Layout::make_contiguous(type);
    if (bytes.empty()) return {};
    if (input.storage == Storage::weights)
      return allocate_poisoned(device, device.get_packed_bytes(flatten_to_matrix(type)));
    int64_t next_stride = 1;
    for (size_t axis = 0; axis < type.get_rank(); next_stride *= type.shape[axis++]) {
      if (input.storage == Storage::reversed_axes) layout.strides[axis] = next_stride;
      if (input.storage == Storage::padded)
        layout.strides[axis] *= static_cast<int64_t>(3 + type.get_rank() - axis);
    }
    layout.offset = is_scalar(type.element) ? 1 : 0;
    const auto get_element_offset = [&](int64_t index) {
      if (input.storage == Storage::contiguous) return layout.offset + index;
      int64_t offset = layout.offset;
      for (size_t axis = type.get_rank(); axis-- > 0; index /= type.shape[axis]) {
        offset += index % type.shape[axis] * layout.strides[axis];
      }
      return offset;
    };
    const int64_t size = get_block_bytes(type.element);
    const int64_t count = std::ssize(bytes) / size;
    DeviceMemory memory = allocate_poisoned(device, (get_element_offset(count - 1) + 1) * size);
    for (int64_t index = 0; index < count; ++index) {
      std::memcpy(memory.get() + get_element_offset(index) * size, bytes.data() + index * size,
                  size);
    }
    return memory;
  }

  Tensor run_op(Device& device, Op op, const std::vector<Input>& inputs,
                const Attributes& attributes, int64_t packed_rows = INT64_MAX) {
    std::optional<PersistentTensor> matrix;
    KernelRequest request{.op = op, .attributes = attributes};
    std::vector<TensorType> types;
    std::vector<DeviceMemory> memory;
    std::vector<DevicePointer> pointers;
    for (const Input& input : inputs) {
      types.push_back(input.tensor.type);
      memory.push_back(upload_input(device, input, request.inputs.emplace_back()));
      pointers.push_back(memory.back().get() + request.inputs.back().get_offset_bytes());
      if (input.storage != Storage::weights) continue;
      request.reads_packed_weights = true;
      matrix = PersistentTensor::create_unpacked_weights(device, types.back(), input.tensor.bytes,
                                                         pointers.back());
      matrix->pack_rows(packed_rows);
    }
    request.output = Layout::make_contiguous(infer_result_type(op, types, attributes));
    const auto kernel = device.prepare(request);
    kernel_ = kernel->get_info();
    const DeviceMemory workspace = allocate_poisoned(device, kernel_.workspace_bytes);
    const DeviceMemory output = allocate_poisoned(device, request.output.get_size_bytes());
    std::byte* const result = op == Op::cache_write ? pointers[0] : output.get();
    device.open_stream()->launch(*kernel, {pointers, result, workspace.get(),
                                           matrix ? matrix->get_deferred_packing() : nullptr});
    return {request.output, {result, result + output.size()}};
  }

  std::unique_ptr<Device> serial_ = open_cpu_device({1, GetParam()});
  std::unique_ptr<Device> threaded_ = open_cpu_device({3, GetParam()});
};

#define TEMPER_TEST_EVERY_INSTRUCTION_SET(suite)                                       \
  INSTANTIATE_TEST_SUITE_P(, suite,                                                    \
                           testing::ValuesIn(get_supported_instruction_sets().begin(), \
                                             get_supported_instruction_sets().end()),  \
                           [](const auto& set) { return std::string(get_name(set.param)); })

}  // namespace temper::cpu
