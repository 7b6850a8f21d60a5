// Test helpers that run one kernel request on a simulated GPU, with each tensor in an allocation of
// its exact size, and check the output against the reference.
#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <functional>
#include <string>
#include <vector>

#include "reference/check_output.h"
#include "runtime/base/error.h"
#include "runtime/base/random.h"
#include "runtime/gpu/gpu_device.h"
#include "runtime/gpu/sim/sim_driver.h"
#include "runtime/graph/visit_type.h"

namespace temper::gpu::testing {

inline GpuDevice open_simulated_gpu(const sim::DeviceModel& device_model,
                                    const GpuOptions& options = {}) {
  return {std::move(sim::open_simulated_drivers({device_model})[0]), 0, options};
}
inline GpuDevice open_simulated_gpu(std::string_view device_name, const GpuOptions& options = {}) {
  return open_simulated_gpu(sim::find_device_model(device_name).value(), options);
}

// Returns the error that `work` throws as "code: message", or "no error".
template <class Work>
std::string capture_error(Work work) {
  try {
    work();
  } catch (const Error& error) {
    return fmt::format("{}: {}", get_name(error.code()), error.what());
  }
  return "no error";
}

// A tensor's values and its layout in device memory. Gaps between the values stay unwritten.
struct Operand {
  reference::Tensor tensor;
  Layout layout = Layout::make_contiguous(tensor.type);

  Operand with_strides(const Extents& strides, int64_t offset = 0) const {
    return {tensor, {tensor.type, strides, offset}};
  }
  // Returns the same values with the last two axes swapped in memory.
  Operand transposed() const {
    Extents strides = layout.strides;
    strides.back() = layout.shape[layout.get_rank() - 2];
    strides[layout.get_rank() - 2] = 1;
    return with_strides(strides);
  }
};

inline Operand make_operand(const TensorType& type, const std::vector<double>& values) {
  return {reference::encode(type, values)};
}

inline Operand make_random_operand(ElementType element, const Extents& shape, uint64_t seed = 1) {
  const TensorType type{element, shape};
  Random random(seed, static_cast<uint64_t>(type.get_element_count()));
  if (!is_quantized_weight(element)) {
    std::vector<double> values(type.get_element_count());
    for (double& value : values)
      value = element == ElementType::boolean
                  ? random.next_bool(0.6)
                  : random.next_normal() * (element == ElementType::i32 ? 1e9 : 1);
    return make_operand(type, values);
  }
  std::vector<std::byte> bytes(type.get_size_bytes());
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random.next());
  visit_quantized(element, [&]<class Block>(std::type_identity<Block>) {
    for (Block& block :
         std::span(reinterpret_cast<Block*>(bytes.data()), bytes.size() / sizeof(Block))) {
      block.scale =
          from_float<decltype(Block::scale)>(static_cast<float>(random.next_normal() / 64));
      if constexpr (Block::kHasMinimum)
        block.minimum = from_float<Float16>(static_cast<float>(random.next_normal()));
    }
  });
  return {{type, std::move(bytes)}};
}

struct KernelTestCase {
  Op op;
  std::vector<Operand> inputs;
  Attributes attributes;
  Precision precision = Precision::ieee;

  KernelRequest make_request() const {
    KernelRequest request{op, attributes, precision};
    std::vector<TensorType> types;
    for (const Operand& input : inputs) {
      request.inputs.push_back(input.layout);
      types.push_back(input.layout);
    }
    request.output = Layout::make_contiguous(infer_result_type(op, types, attributes));
    return request;
  }

  // Returns whether input `index` is a `weights` node, which the device packs.
  bool is_weights(size_t index) const {
    return is_linear(op) ? index == 1
                         : op == Op::gather && is_quantized_weight(inputs[index].layout.element);
  }

  std::string describe() const {
    std::string text = fmt::format("{} ({})", get_name(op), get_name(precision));
    for (const Operand& input : inputs) {
      text +=
          fmt::format(" {} by {}", to_string(input.tensor.type), to_string(input.layout.strides));
    }
    return text;
  }
};

inline DeviceMemory upload_operand(Device& device, Stream& stream, const Operand& operand) {
  const Layout& layout = operand.layout;
  if (layout.get_element_count() == 0) return {};
  if (layout.is_contiguous()) {
    DeviceMemory memory(device, layout.get_offset_bytes() + layout.get_size_bytes());
    stream.upload(memory.get() + layout.get_offset_bytes(), operand.tensor.bytes.data(),
                  layout.get_size_bytes());
    return memory;
  }
  const auto get_offset = [&](int64_t index) {
    int64_t offset = layout.offset;
    for (size_t axis = layout.get_rank(); axis-- > 0; index /= layout.shape[axis]) {
      offset += index % layout.shape[axis] * layout.strides[axis];
    }
    return offset;
  };
  const int64_t bytes = get_block_bytes(layout.element);
  DeviceMemory memory(device, (get_offset(layout.get_element_count() - 1) + 1) * bytes);
  for (int64_t index = 0; index < layout.get_element_count(); ++index) {
    stream.upload(memory.get() + get_offset(index) * bytes, &operand.tensor.bytes[index * bytes],
                  bytes);
  }
  return memory;
}

inline DeviceMemory pack_operand(Device& device, const Operand& operand) {
  if (operand.layout.get_element_count() == 0) return {};
  const TensorType matrix = flatten_to_matrix(operand.tensor.type);
  DeviceMemory memory(device, device.get_packed_bytes(matrix));
  device.pack_weights(matrix, operand.tensor.bytes.data(), memory.get());
  return memory;
}

struct KernelResult {
  KernelInfo kernel;
  reference::Tensor output;
};

inline KernelResult run_kernel(Device& device, const KernelTestCase& test_case) {
  const KernelRequest request = test_case.make_request();
  const std::unique_ptr<const Kernel> kernel = device.prepare(request);
  std::vector<DeviceMemory> memory;
  std::vector<DevicePointer> inputs;
  const DeviceMemory workspace(device, kernel->get_info().workspace_bytes);
  const DeviceMemory result(device, request.output.get_size_bytes());
  KernelResult kernel_result{
      kernel->get_info(),
      {request.output, std::vector<std::byte>(request.output.get_size_bytes())}};
  const std::unique_ptr<Stream> stream = device.open_stream();
  for (const Operand& input : test_case.inputs) {
    memory.push_back(test_case.is_weights(inputs.size()) ? pack_operand(device, input)
                                                         : upload_operand(device, *stream, input));
    DevicePointer start = memory.back().get();
    inputs.push_back(start == nullptr ? nullptr : start + input.layout.get_offset_bytes());
  }
  DevicePointer output = test_case.op == Op::cache_write ? inputs[0] : result.get();
  stream->launch(*kernel, {inputs, output, workspace.get()});
  stream->download(kernel_result.output.bytes.data(), output, request.output.get_size_bytes());
  stream->synchronize();
  return kernel_result;
}

// Expects `compute` to return a correct output in a permitted precision. Returns the kernel that it
// used.
inline KernelInfo check_kernel(const KernelTestCase& test_case, std::string_view device_name,
                               const std::function<KernelResult()>& compute) {
  KernelResult kernel_result;
  const std::string error = capture_error([&] { kernel_result = compute(); });
  if (error != "no error") {
    ADD_FAILURE() << test_case.describe() << ": " << error;
    return {};
  }
  std::vector<reference::TensorRef> inputs;
  inputs.reserve(test_case.inputs.size());
  for (const Operand& input : test_case.inputs) inputs.push_back(input.tensor);
  const auto verdict = reference::check_output(test_case.op, test_case.attributes, inputs,
                                               kernel_result.kernel, kernel_result.output);
  if (!verdict.passed()) {
    ADD_FAILURE() << test_case.describe() << " by " << kernel_result.kernel.name << " on "
                  << device_name << ": " << verdict.mismatch->message;
  }
  EXPECT_TRUE(kernel_result.kernel.precision == Precision::ieee ||
              kernel_result.kernel.precision == test_case.precision);
  return kernel_result.kernel;
}

inline KernelInfo check_kernel(Device& device, const KernelTestCase& test_case) {
  return check_kernel(test_case, device.get_name(), [&] { return run_kernel(device, test_case); });
}

}  // namespace temper::gpu::testing
