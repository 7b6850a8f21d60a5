#include "fuzz/check/conversion_check.h"

#include <algorithm>
#include <cmath>

#include "fuzz/check/near_ties.h"
#include "fuzz/check/row_distance.h"
#include "reference/models/forward.h"
#include "reference/tensor.h"
#include "runtime/base/machine.h"
#include "runtime/formats/gguf.h"
#include "runtime/model/convert/gguf_conversion.h"
#include "runtime/model/model.h"
#include "runtime/quantize/quantize.h"

namespace temper::fuzz {
namespace {

constexpr uint64_t kMaxConvertedTokenCount = 48;

ModelFile write_and_reopen(const ModelFile& file, const TemporaryDirectory& directory) {
  write_gguf(directory / "model.gguf", file);
  return open_model_file(directory / "model.gguf");
}

// Sums of squares over the values of some blocks.
struct QuantizationError {
  double error = 0;
  double step = 0;  // Of a uniform grid of the format's size over each block's range.

  void add_block(std::span<const double> original, std::span<const double> decoded, int bits) {
    double max_magnitude = 0;
    for (size_t index = 0; index < original.size(); ++index) {
      max_magnitude = std::max(max_magnitude, std::abs(original[index]));
      error += std::pow(decoded[index] - original[index], 2);
    }
    step += std::pow(std::ldexp(max_magnitude, 1 - bits), 2) * static_cast<double>(original.size());
  }

  void check(double max_step_count, const StoredTensor& tensor, std::string_view part) const {
    if (error <= max_step_count * max_step_count * step) return;
    throw Failure(Check::quantization,
                  fmt::format("{} of tensor '{}' ({}) has an RMS error of {:.2g} quantization "
                              "steps; expected at most {}",
                              part, tensor.name, to_string(tensor.type), std::sqrt(error / step),
                              max_step_count));
  }
};

// Rounding to a uniform grid is wrong by at most half a step, and an encoder must be as good on
// average. A single row may be twice as bad, since scales are quantized too.
void check_quantized_values(const StoredTensor& tensor, std::span<const double> original,
                            std::span<const double> decoded) {
  const ElementTraits traits = get_traits(tensor.type.element);
  const auto row_length = static_cast<size_t>(tensor.type.shape.back());
  const auto block_size = static_cast<size_t>(traits.block_size);
  QuantizationError total;
  for (size_t start = 0; start < original.size(); start += row_length) {
    QuantizationError row;
    for (size_t first = start; first < start + row_length; first += block_size) {
      row.add_block(original.subspan(first, block_size), decoded.subspan(first, block_size),
                    traits.bits);
    }
    row.check(1, tensor, fmt::format("row {}", start / row_length));
    total = {total.error + row.error, total.step + row.step};
  }
  total.check(0.5, tensor, "all");
}

}  // namespace

void check_conversion(const ModelFixture& fixture, const ModelFile& file) {
  std::optional<ModelFile> converted;
  try {
    converted = convert_to_gguf(file);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unsupported) throw;
    return;
  }
  Random random(fixture.test_case.graphs.front().seed, "conversion");
  const std::vector<Token> tokens =
      generate_tokens(random, std::min(fixture.model.context_length, kMaxConvertedTokenCount),
                      fixture.model.vocabulary_size);
  NearTieFinder near_ties(tokens.size(), kMaxRowDistance);
  const std::vector<double> expected =
      reference::run_forward_pass(fixture.source.get_unmodified(), tokens, nullptr, nullptr,
                                  {.on_routing = std::ref(near_ties)});

  const Rig rig = open_rig({}, {.thread_count = 1});
  const int64_t token_count = std::ssize(tokens);
  const TemporaryDirectory directory;
  Model model(write_and_reopen(*converted, directory), rig.devices(),
              {.context_length = token_count,
               .batch_size = token_count,
               .logit_row_count = token_count,
               .cache_type = ElementType::f32,
               .host_memory_limit = get_usable_memory_bytes()});
  const size_t row_size = expected.size() / tokens.size();
  size_t position = 0;
  model.forward_in_batches(
      {0, tokens, tokens.size()},
      [&](std::span<const float> row) {
        if (position == near_ties.get_determined_token_count()) return;
        check_row_distance(Check::conversion, row,
                           std::span(expected).subspan(position * row_size, row_size), position);
        ++position;
      },
      {.output_kind = model.get_config().is_encoder ? OutputKind::hidden : OutputKind::logits});
  fixture.result.checked_value_count += position * row_size;
}

void check_quantization(const ModelFixture& fixture, const ModelFile& file) {
  ThreadPool pool(fixture.test_case.thread_count);
  const ModelFile source = convert_to_gguf(file);
  const TemporaryDirectory directory;
  const ModelFile quantized =
      write_and_reopen(quantize(source, find_mix(fixture.model.quantization), pool), directory);
  for (const StoredTensor& tensor : source.get_tensors()) {
    const StoredTensor& result = quantized.get_tensor(tensor.name, tensor.type.shape);
    const std::vector<double> original = reference::decode({tensor.type, tensor.read().span});
    const std::vector<double> decoded = reference::decode({result.type, result.read().span});
    if (!is_float(result.type.element)) {
      check_quantized_values(result, original, decoded);
    } else if (decoded != reference::decode(reference::encode(result.type, original))) {
      throw Failure(Check::quantization, fmt::format("tensor '{}' ({}) is not correctly rounded",
                                                     tensor.name, to_string(result.type)));
    }
    fixture.result.checked_value_count += decoded.size();
  }
}

}  // namespace temper::fuzz
