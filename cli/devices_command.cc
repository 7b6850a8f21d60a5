#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <memory>
#include <span>

#include "cli/commands.h"
#include "cli/rig_flags.h"
#include "cli/table.h"
#include "runtime/formats/json_writer.h"
#include "runtime/gpu/kernel_report.h"
#include "runtime/gpu/sim/conformance.h"
#include "runtime/gpu/sim/kernel_profile.h"

namespace temper::cli {
namespace {

using gpu::GpuDevice;
using gpu::SampleMatmul;

struct Flags {
  RigFlags rig;
  bool json = false;
  bool check = false;
  bool bench = false;
  int64_t size = 2048;
};

std::vector<std::string_view> get_feature_names(const gpu::Features& features) {
  std::vector<std::string_view> names;
  for (int index = 0; index <= static_cast<int>(gpu::kLastFeature); ++index) {
    const auto feature = static_cast<gpu::Feature>(index);
    if (features.has(feature)) names.push_back(get_name(feature));
  }
  return names;
}

// Result rows that print as JSON objects or as a table whose headings are the JSON keys.
class ResultTable {
 public:
  explicit ResultTable(std::vector<std::string> keys) : table_{std::move(keys)} {}

  template <class... Cells>
  void add_row(const Cells&... cells) {
    size_t column = 0;
    JsonObjectText& object = objects_.emplace_back();
    (object.add_member(table_.front()[column++], cells), ...);
    table_.push_back({fmt::format("{}", cells)...});
  }

  // Prints one device. If `as_json`, prints the object `device` on one line with the rows under
  // `key`. Otherwise prints `heading` and a table.
  void print(bool as_json, JsonObjectText device, std::string_view key,
             const std::string& heading) const {
    if (as_json)
      return fmt::print("{}\n", device.add_member(key, JsonText::make_array(objects_)).get_text());
    fmt::print("{}\n", heading);
    print_table(table_, "  ");
    fmt::print("\n");
  }

 private:
  Table table_;
  std::vector<JsonObjectText> objects_;
};

// Prints the features of `device` and the kernel that it selects for each sample matmul.
// `gpu_device` is null for the CPU.
void print_device(const Device& device, const GpuDevice* gpu_device, const Flags& flags) {
  const uint64_t free_bytes = device.get_available_memory();
  JsonObjectText json{{"device", device.get_name()}, {"free_bytes", free_bytes}};
  std::string heading = fmt::format("{}: {} free", device.get_name(), format_bytes(free_bytes));
  std::vector<SampleMatmul> samples = gpu::make_sample_matmuls(flags.size);
  if (gpu_device != nullptr) {
    const gpu::Properties properties = gpu_device->get_driver().get_properties();
    const std::vector<std::string_view> features = get_feature_names(gpu_device->get_features());
    json.add_member("capability", to_string(properties.capability))
        .add_member("image", to_string(properties.compiled_capability))
        .add_member("shared_bytes", gpu_device->get_features().shared_bytes)
        .add_member("features", JsonText::make_array(features));
    heading += fmt::format(
        "\n  capability {}, kernels built for {}, {} of shared memory\n  features: {}",
        to_string(properties.capability), to_string(properties.compiled_capability),
        format_bytes(gpu_device->get_features().shared_bytes), fmt::join(features, " "));
    const std::vector<SampleMatmul> small_samples = gpu::make_small_sample_dots();
    samples.insert(samples.begin(), small_samples.begin(), small_samples.end());
  }
  ResultTable rows({"shape", "type", "allowed", "precision", "kernel", "reason"});
  for (const SampleMatmul& sample : samples) {
    const KernelInfo kernel = device.prepare(sample.request)->get_info();
    rows.add_row(sample.shape, sample.type, get_name(sample.request.precision),
                 get_name(kernel.precision), kernel.name,
                 gpu_device == nullptr ? "no tensor cores"
                                       : gpu::explain_selection(*gpu_device, sample.request));
  }
  rows.print(flags.json, json, "dots", heading);
}

// Prints how each intrinsic compares with its simulation. Returns true if all results are
// bit-identical.
bool check_intrinsics(const GpuDevice& gpu_device, const Flags& flags) {
  bool matches_simulation = true;
  ResultTable rows({"instruction", "inputs", "lanes", "different"});
  for (const auto& result : gpu::sim::compare_with_simulation(
           gpu_device.get_driver(), gpu_device.get_driver().get_properties())) {
    matches_simulation = matches_simulation && result.mismatch_count == 0;
    rows.add_row(result.instruction, result.inputs, result.lane_count, result.mismatch_count);
  }
  rows.print(flags.json, {{"device", gpu_device.get_name()}}, "intrinsics", gpu_device.get_name());
  return matches_simulation;
}

std::vector<SampleMatmul> make_benchmark_samples(int64_t size, bool is_simulated) {
  std::vector<SampleMatmul> samples = gpu::make_sample_matmuls(size);
  std::ranges::move(gpu::make_batch_samples(size), std::back_inserter(samples));
  // A simulated GPU's times say nothing about thresholds.
  if (!is_simulated)
    std::ranges::move(gpu::make_threshold_samples(size), std::back_inserter(samples));
  return samples;
}

// Times every applicable kernel on each of `samples` and prints the results.
void benchmark_kernels(GpuDevice& gpu_device, std::span<const SampleMatmul> samples,
                       const Flags& flags) {
  ResultTable rows(
      {"shape", "type", "allowed", "kernel", "microseconds", "giga_operations_per_second"});
  for (const SampleMatmul& sample : samples) {
    for (const gpu::KernelTiming& timing : gpu::benchmark_kernels(gpu_device, sample.request)) {
      rows.add_row(sample.shape, sample.type, get_name(sample.request.precision), timing.kernel,
                   std::round(timing.seconds * 1e7) / 10,
                   std::round(timing.operations_per_second / 1e7) / 100);
    }
  }
  rows.print(flags.json, {{"device", gpu_device.get_name()}}, "timings", gpu_device.get_name());
}

// Prints the simulator's memory access counters for every applicable kernel on each `linear`
// and `attention` in `samples`.
void profile_kernels(const GpuDevice& gpu_device, std::span<const SampleMatmul> samples,
                     const Flags& flags) {
  const auto round = [](double value) { return std::round(value * 1000) / 1000; };
  ResultTable rows({"shape", "type", "kernel", "sector_ratio", "narrow_fraction", "bank_conflicts",
                    "blocks_per_multiprocessor"});
  for (const SampleMatmul& sample : samples) {
    if (sample.request.op == Op::dot) continue;
    for (const auto& profile : gpu::sim::profile_kernels(gpu_device, sample.request)) {
      rows.add_row(sample.shape, sample.type, profile.kernel, round(profile.sector_ratio),
                   round(profile.narrow_fraction), profile.bank_conflict_count,
                   round(profile.blocks_per_multiprocessor));
    }
  }
  rows.print(flags.json, {{"device", gpu_device.get_name()}}, "counters", gpu_device.get_name());
}

ExitStatus run_devices_command(const Flags& flags) {
  if (flags.size < 256 || flags.size > 65536 || flags.size % 256 != 0) {
    fail(ErrorCode::invalid_argument, "--size is {}; use a multiple of 256, up to 65536",
         flags.size);
  }
  flags.rig.get_f32_default();  // Validates --f32, although every precision is listed.
  const Rig rig = flags.rig.open_devices();
  const bool is_simulated = flags.rig.get_spec().value_or(RigSpec{}).kind == RigKind::simulated;
  const bool is_listing = !flags.check && !flags.bench;
  if (!is_listing && rig.get_gpus().empty())
    fail(ErrorCode::not_found, "--check and --bench require a GPU in --rig");
  bool matches_simulation = true;
  for (Device* device : rig.devices()) {
    auto* gpu_device = dynamic_cast<GpuDevice*>(device);
    if (is_listing) print_device(*device, gpu_device, flags);
    if (gpu_device == nullptr) continue;
    if (flags.check)
      matches_simulation = check_intrinsics(*gpu_device, flags) && matches_simulation;
    if (!flags.bench) continue;
    const std::vector<SampleMatmul> samples = make_benchmark_samples(flags.size, is_simulated);
    benchmark_kernels(*gpu_device, samples, flags);
    if (is_simulated) profile_kernels(*gpu_device, samples, flags);
  }
  return matches_simulation ? ExitStatus::ok : ExitStatus::failed;
}

}  // namespace

void add_devices_command(Command& root) {
  const auto flags = std::make_shared<Flags>();
  Command command = root.add_command("devices", "Show each device's features and dot kernels",
                                     "--rig sim:gtx1660,rtx5080");
  flags->rig.add_to(command);
  command.add_flag("--json", flags->json, "Print one JSON object per line");
  command.add_flag("--check", flags->check,
                   "Compare each GPU's instructions with their simulation");
  command.add_flag("--bench", flags->bench, "Time every applicable GPU kernel on sample requests");
  command.add_option("--size", flags->size, "M, N and K of the large sample matmuls");
  command.set_action([flags] { return run_devices_command(*flags); });
}

}  // namespace temper::cli
