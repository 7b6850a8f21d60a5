#include <algorithm>

#include "cli/activity.h"
#include "cli/commands.h"
#include "cli/interrupt.h"
#include "cli/model_flags.h"
#include "cli/output_path.h"
#include "runtime/base/file.h"
#include "runtime/base/status_line.h"
#include "runtime/formats/gguf.h"
#include "runtime/formats/printable.h"
#include "runtime/model/convert/calibration.h"
#include "runtime/model/convert/gguf_conversion.h"
#include "runtime/model/placement.h"
#include "runtime/quantize/quantize.h"

namespace temper::cli {
namespace {

struct QuantizeFlags {
  ModelFlags model;
  std::string output;
  std::string type;
  std::optional<std::string> size;
  bool no_calibration = false;
  bool json = false;
};

ModelFile make_quantized_model(const QuantizeFlags& flags, ThreadPool& pool,
                               const std::stop_token& stop) {
  // No file has been written yet, so an interrupt can exit without cleanup.
  const std::stop_callback on_stop(stop, Interrupt::terminate_with_sigint);
  const bool is_adaptive = flags.type == "adaptive";
  if (is_adaptive ? flags.size.has_value() == flags.model.get_rig_flags().get_spec().has_value()
                  : flags.size.has_value()) {
    fail(ErrorCode::invalid_argument,
         "the type 'adaptive' takes either --size or --rig, and no other type takes --size");
  }
  const Mix* mix = is_adaptive ? nullptr : &find_mix(flags.type);
  const uint64_t size = parse_bytes(flags.size.value_or("0"));
  const ModelFile source = convert_to_gguf(flags.model.open_file());
  if (std::ranges::any_of(source.get_tensors(), [](const StoredTensor& tensor) {
        return !is_scalar(tensor.type.element);
      })) {
    log(LogLevel::warning, "{} is quantized already, so the errors will add up", source.get_name());
  }
  const Activity activity("measuring the weights");
  Importance importance;
  if (!flags.no_calibration && (is_adaptive || !is_float(mix->base))) {
    importance = calibrate(source, flags.model.get_rig_flags().get_options().thread_count);
  }
  if (mix != nullptr) return quantize(source, *mix, pool, importance);
  if (flags.size) {
    return quantize_adaptively(
        source, [&](const ModelFile& candidate) { return compute_gguf_size(candidate) <= size; },
        pool, importance);
  }
  const Rig rig = flags.model.open_rig();
  return quantize_adaptively(
      source,
      [&](const ModelFile& candidate) {
        return fits_without_spilling(candidate, rig.devices(), flags.model.get_options());
      },
      pool, importance);
}

void write_with_progress(const std::string& path, const ModelFile& model,
                         const std::stop_token& stop) {
  StatusLine status;
  size_t started_count = 0;
  write_gguf(path, model, [&](const StoredTensor& tensor) {
    if (stop.stop_requested()) fail(ErrorCode::cancelled, "{} was not written", path);
    status.show(fmt::format("tensor {} of {}: {} {}", ++started_count, model.get_tensors().size(),
                            make_printable(tensor.name), to_string(tensor.type)));
  });
}

ExitStatus run_quantize(const QuantizeFlags& flags) {
  if (is_file(flags.output))
    check_output_is_not_input(flags.output, list_model_files(flags.model.get_argument()));
  const Interrupt interrupt;
  ThreadPool pool(flags.model.get_rig_flags().get_options().thread_count);
  const Stopwatch clock;
  const ModelFile model = make_quantized_model(flags, pool, interrupt.get_token());
  write_with_progress(flags.output, model, interrupt.get_token());
  int64_t value_count = 0;
  for (const StoredTensor& tensor : model.get_tensors())
    value_count += tensor.type.get_element_count();
  const uint64_t bytes = compute_gguf_size(model);
  const double bits_per_weight =
      8 * static_cast<double>(bytes) / static_cast<double>(std::max<int64_t>(value_count, 1));
  if (flags.json) {
    fmt::print("{{\"bytes\":{},\"bits_per_weight\":{},\"seconds\":{}}}\n", bytes, bits_per_weight,
               clock.get_elapsed().count());
  } else {
    fmt::print("wrote {}: {}, {:.2f} bits a weight, in {:.1f} s\n", flags.output,
               format_bytes(bytes), bits_per_weight, clock.get_elapsed().count());
  }
  return ExitStatus::ok;
}

}  // namespace

void add_quantize_command(Command& root) {
  const auto flags = std::make_shared<QuantizeFlags>();
  Command command = root.add_command("quantize", "Write a model as a GGUF file in another format",
                                     "model-f16.gguf model.gguf q4_k_m");
  flags->model.add_to(command);
  command.add_option("OUT", flags->output, "The GGUF file to write", Command::Presence::required);
  command.add_option("TYPE", flags->type, "f16, q8_0, q4_k_m and so on, or adaptive",
                     Command::Presence::required);
  command.add_option("--size", flags->size, "For adaptive: the maximum file size, such as 4.5GiB");
  command.add_flag(
      "--no-calibration", flags->no_calibration,
      "Do not run the model to learn which weights matter: quicker, and less accurate");
  command.add_flag("--json", flags->json, "Print one JSON object");
  command.set_action([flags] { return run_quantize(*flags); });
}

}  // namespace temper::cli
