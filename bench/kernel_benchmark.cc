// Benchmarks of the CPU's matrix kernels, on all cores. GMAC/s counts multiply-adds, and GB/s
// counts the bytes of weights or KV cache read. With the path of MKL as its argument, it also times
// the same dots in MKL.
#include <benchmark/benchmark.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <numeric>
#include <vector>

#include "runtime/base/random.h"
#include "runtime/base/units.h"
#include "runtime/cpu/cpu_device.h"

namespace temper {
namespace {

using enum ElementType;

// Larger than any CPU cache, as a model's weights are.
constexpr size_t kColdBytes = 256 * kMiB;

benchmark::Counter make_rate_counter(auto count) {
  return {static_cast<double>(count) * 1e-9, benchmark::Counter::kIsIterationInvariantRate};
}

// One kernel with its operands, which are filled with kFillByte. That byte gives a small normal
// number in every type, and kernel time depends on values only when they are subnormal.
class KernelBenchmark {
 public:
  static constexpr std::byte kFillByte{0x3c};

  // `cold_inputs` lists the indices of the inputs that must not stay in cache: they are replicated
  // to fill kColdBytes, and each launch reads the next copy.
  KernelBenchmark(Op op, const std::vector<TensorType>& inputs,
                  std::vector<size_t> cold_inputs = {})
      : cold_inputs_(std::move(cold_inputs)) {
    KernelRequest request{.op = op, .reads_packed_weights = is_linear(op)};
    for (const TensorType& input : inputs) {
      const bool is_weights = is_linear(op) && &input == &inputs[1];
      sizes_.push_back(is_weights ? device_->get_packed_bytes(flatten_to_matrix(input))
                                  : input.get_size_bytes());
      request.inputs.push_back(Layout::make_contiguous(input));
    }
    for (const size_t input : cold_inputs_) cold_bytes_ += sizes_[input];
    copy_count_ = cold_inputs_.empty() ? 1 : kColdBytes / cold_bytes_ + 1;
    for (size_t input = 0; input < inputs.size(); ++input) {
      input_addresses_.push_back(allocate(
          sizes_[input] * (std::ranges::count(cold_inputs_, input) > 0 ? copy_count_ : 1)));
    }
    request.output = Layout::make_contiguous(infer_result_type(op, inputs, {}));
    kernel_ = device_->prepare(request);
    output_ = allocate(request.output.get_size_bytes());
    workspace_ = allocate(kernel_->get_info().workspace_bytes);
  }

  float* get_float_input(size_t input) const {
    return reinterpret_cast<float*>(input_addresses_[input]);
  }
  float* get_output() const { return reinterpret_cast<float*>(output_); }
  int32_t* get_integer_input(size_t input) const {
    return reinterpret_cast<int32_t*>(input_addresses_[input]);
  }

  void measure_launches(benchmark::State& state, int64_t multiply_add_count) const {
    const auto stream = device_->open_stream();
    std::vector<DevicePointer> inputs = input_addresses_;
    size_t copy_index = 0;
    while (state.KeepRunning()) {
      for (const size_t input : cold_inputs_)
        inputs[input] = input_addresses_[input] + copy_index * sizes_[input];
      copy_index = (copy_index + 1) % copy_count_;
      stream->launch(*kernel_, {inputs, output_, workspace_});
    }
    state.counters["GMAC"] = make_rate_counter(multiply_add_count);
    if (!cold_inputs_.empty()) state.counters["GB"] = make_rate_counter(cold_bytes_);
    state.SetLabel(kernel_->get_info().name);
  }

 private:
  DevicePointer allocate(size_t bytes) {
    std::byte* const memory = memory_.emplace_back(*device_, bytes).get();
    std::fill_n(memory, bytes, kFillByte);
    return memory;
  }

  std::unique_ptr<Device> device_ = open_cpu_device();
  std::vector<DeviceMemory> memory_;
  std::unique_ptr<const Kernel> kernel_;
  std::vector<size_t> cold_inputs_;
  std::vector<size_t> sizes_;
  std::vector<DevicePointer> input_addresses_;
  DevicePointer output_ = nullptr;
  DevicePointer workspace_ = nullptr;
  size_t cold_bytes_ = 0;
  size_t copy_count_ = 1;
};

// The feed-forward matrix of Llama 3.2 1B.
constexpr int64_t kRowCount = 8192;
constexpr int64_t kColumnCount = 2048;

void benchmark_linear(benchmark::State& state, ElementType type) {
  const int64_t token_count = state.range(0);
  const TensorType activations{is_float(type) ? f32 : q8_activation, {token_count, kColumnCount}};
  KernelBenchmark(Op::linear, {activations, {type, {kRowCount, kColumnCount}}}, {1})
      .measure_launches(state, token_count * kRowCount * kColumnCount);
}

// The gate matrices of Qwen3-30B-A3B, with 8 experts for each token. Only the experts that some
// token selects are allocated, so that the bytes counted are those read.
void benchmark_indexed_linear(benchmark::State& state, ElementType type) {
  constexpr int64_t kExpertRowCount = 768;
  constexpr int64_t kIdsPerToken = 8;
  const int64_t token_count = state.range(0);
  const int64_t id_count = token_count * kIdsPerToken;
  const int64_t expert_count = std::min<int64_t>(id_count, 128);
  const KernelBenchmark bench(Op::indexed_linear,
                              {{q8_activation, {token_count, kColumnCount}},
                               {type, {expert_count, kExpertRowCount, kColumnCount}},
                               {i32, {token_count, kIdsPerToken}}},
                              {1});
  Random random(1);
  for (int64_t index = 0; index < id_count; ++index) {
    bench.get_integer_input(2)[index] = static_cast<int32_t>(
        index < expert_count ? index : random.next_in_range(0, expert_count - 1));
  }
  bench.measure_launches(state, id_count * kExpertRowCount * kColumnCount);
}

void benchmark_packing(benchmark::State& state, ElementType type) {
  const auto device = open_cpu_device();
  const TensorType matrix{type, {kRowCount, kColumnCount}};
  const std::vector<std::byte> rows(matrix.get_size_bytes(), KernelBenchmark::kFillByte);
  const DeviceMemory packed(*device, device->get_packed_bytes(matrix));
  while (state.KeepRunning()) device->pack_weights(matrix, rows.data(), packed.get());
  state.SetBytesProcessed(state.iterations() * std::ssize(rows));
}

void benchmark_dot(benchmark::State& state) {
  const TensorType square{f32, {state.range(0), state.range(1), state.range(1)}};
  KernelBenchmark(Op::dot, {square, square})
      .measure_launches(state, square.get_element_count() * state.range(1));
}

// cblas_sgemm_batch_strided
using BatchedSgemm = void(int layout, int transposes_left, int transposes_right, int rows,
                          int columns, int depth, float alpha, const float* left, int left_pitch,
                          int left_stride, const float* right, int right_pitch, int right_stride,
                          float beta, float* out, int out_pitch, int out_stride, int batch_count);

void benchmark_blas_dot(benchmark::State& state, BatchedSgemm* multiply) {
  constexpr int kRowMajor = 101;
  constexpr int kNoTranspose = 111;
  const TensorType square{f32, {state.range(0), state.range(1), state.range(1)}};
  const KernelBenchmark bench(Op::dot, {square, square});
  const auto size = static_cast<int>(state.range(1));
  while (state.KeepRunning()) {
    multiply(kRowMajor, kNoTranspose, kNoTranspose, size, size, size, 1, bench.get_float_input(0),
             size, size * size, bench.get_float_input(1), size, size * size, 0, bench.get_output(),
             size, size * size, static_cast<int>(state.range(0)));
  }
  state.counters["GMAC"] = make_rate_counter(square.get_element_count() * size);
}

// Times attention with the heads of Llama 3.2 1B, for the last `token_count` tokens of one causal
// sequence.
void benchmark_attention(benchmark::State& state, ElementType type) {
  constexpr int64_t kHeadCount = 32;
  constexpr int64_t kHeadDim = 64;
  constexpr int64_t kPageSize = 32;
  const int64_t token_count = state.range(0);
  const int64_t page_count = state.range(1) / kPageSize;
  const TensorType cache{type, {page_count, 8, kPageSize, kHeadDim}};
  const KernelBenchmark bench(Op::attention,
                              {{f32, {token_count, kHeadCount, kHeadDim}},
                               cache,
                               cache,
                               {i32, {1, page_count}},
                               {i32, {token_count, 3}}},
                              {1, 2});
  std::iota(bench.get_integer_input(3), bench.get_integer_input(3) + page_count, 0);
  int64_t position_count = 0;
  for (int64_t token = 0; token < token_count; ++token) {
    const auto end = static_cast<int32_t>(state.range(1) - token_count + token + 1);
    std::ranges::copy(std::array{0, 0, end}, bench.get_integer_input(4) + 3 * token);
    position_count += end;
  }
  bench.measure_launches(state, 2 * position_count * kHeadCount * kHeadDim);
}

auto* register_benchmark(std::string name, void (*function)(benchmark::State&, ElementType),
                         ElementType type) {
  name += "/" + std::string(get_name(type));
  return benchmark::RegisterBenchmark(name.c_str(), function, type)->UseRealTime();
}

void add_dot_sizes(benchmark::internal::Benchmark* dots) {
  for (const int64_t size : {16, 32, 64, 128, 256, 512, 1024, 2048}) {
    dots->UseRealTime()->Args({std::max<int64_t>(1, (1 << 18) / size / size), size});
  }
}

// Registers the dot benchmarks of the BLAS library at `path`. Returns false if it cannot be loaded.
bool register_blas_benchmarks(const char* path) {
  void* const library = dlopen(path, RTLD_NOW | RTLD_GLOBAL);
  void* const dots = library == nullptr ? nullptr : dlsym(library, "cblas_sgemm_batch_strided");
  if (dots == nullptr) {
    std::fprintf(stderr, "%s\n", dlerror());  // NOLINT(concurrency-mt-unsafe): no thread runs yet.
    return false;
  }
  add_dot_sizes(benchmark::RegisterBenchmark("blas", benchmark_blas_dot,
                                             reinterpret_cast<BatchedSgemm*>(dots)));
  return true;
}

void register_benchmarks() {
  for (const ElementType type : get_weight_types()) {
    register_benchmark("linear", benchmark_linear, type)->Arg(1)->Arg(3)->Arg(8)->Arg(512);
    register_benchmark("pack", benchmark_packing, type);
  }
  for (const ElementType type : {q4_k, q6_k, mxfp4}) {
    register_benchmark("indexed_linear", benchmark_indexed_linear, type)
        ->Arg(1)
        ->Arg(512)
        ->Arg(2048);
  }
  for (const ElementType type : {f16, q8_0}) {
    register_benchmark("attention", benchmark_attention, type)
        ->Args({1, 4096})
        ->Args({512, 512})
        ->Args({512, 4096});
  }
  add_dot_sizes(benchmark::RegisterBenchmark("dot", benchmark_dot));
}

}  // namespace
}  // namespace temper

int main(int argument_count, char** arguments) {
  temper::register_benchmarks();
  benchmark::Initialize(&argument_count, arguments);
  if (argument_count == 2 ? !temper::register_blas_benchmarks(arguments[1])
                          : benchmark::ReportUnrecognizedArguments(argument_count, arguments)) {
    return 2;
  }
  benchmark::RunSpecifiedBenchmarks();
}
