#include "reference/input_variants.h"

#include <algorithm>
#include <cmath>

#include "reference/blocks.h"
#include "reference/expectation.h"
#include "reference/rounding.h"
#include "reference/scalars.h"

namespace temper::reference {
namespace {

constexpr double kF16Roundoff = 0x1p-11;
constexpr double kF16UnderflowError = 0x1p-25;
constexpr double kMaxF16 = 65504;
// Its scale is an f32. Smaller groups have a scale of f16.
constexpr size_t kLargeGroupSize = 256;
constexpr size_t kUnquantized = 0;

bool is_attention(Op op) { return op == Op::attention || op == Op::dense_attention; }
bool is_16_bit(ElementType type) { return type == ElementType::f16 || type == ElementType::bf16; }

// Whether the first input may be converted to suit the second: the weights, or the keys.
bool may_convert_activations(const Operation& operation) {
  const Relaxations& relaxations = operation.relaxations;
  if (!is_linear(operation.op) && !is_attention(operation.op)) return false;
  const ElementType type = operation.inputs[1].type.element;
  if (is_linear(operation.op) && is_16_bit(type)) return may_round_activations(operation);
  return relaxations.quantizes_activations && (is_16_bit(type) || !is_scalar(type));
}

// Returns the sizes of the groups in which the first input may be quantized, the likeliest first.
std::vector<size_t> list_group_sizes(const Operation& operation) {
  const TensorType& type = operation.inputs[1].type;
  std::vector<size_t> sizes = {kQ8BlockSize, kUnquantized};
  if (get_block_size(type.element) == kLargeGroupSize) {
    sizes.insert(sizes.begin(), kLargeGroupSize);
    if (operation.kernel.uses_tensor_cores) sizes.push_back(2 * size_t{kQ8BlockSize});
  }
  return sizes;
}

double get_max_magnitude(std::span<const double> values) {
  double largest = 0;
  for (const double value : values) largest = std::max(largest, std::abs(value));
  return largest;
}

struct QuantizationOptions {
  // The kernel multiplies the weights' minimum by the group's sum, rounded to f16.
  bool has_f16_sum = false;
  // That sum may be of the values before quantization, and also apply the weights' bias.
  bool has_unquantized_sum = false;
};

// Replaces the group `values` with its quantized values, and sets their `radius`.
void quantize_group(std::span<double> values, std::span<double> radius,
                    QuantizationOptions options) {
  // The quotient's error in codes, if it comes from an approximate reciprocal.
  constexpr double kQuotientError = kQ8MaxCode * 0x1p-20;
  constexpr size_t kSumLength = Block::kSubBlockSize;
  const double scale = get_max_magnitude(values) / kQ8MaxCode;
  const ElementType scale_type =
      values.size() == kLargeGroupSize ? ElementType::f32 : ElementType::f16;
  const double stored_scale = round_to(scale_type, scale);
  double scale_error = round_to(scale_type, scale * (1 + kQ8ScaleError)) -
                       round_to(scale_type, scale * (1 - kQ8ScaleError)) + kQ8ScaleError * scale;
  if (options.has_f16_sum) scale_error += std::abs(stored_scale - scale) + 2 * kF16Roundoff * scale;
  // The reciprocal of a subnormal scale overflows.
  if (scale < kMinNormal) scale_error += scale;

  double sum = 0;
  for (size_t first = 0; first < values.size() && scale != 0; first += kSumLength) {
    double sum_error = 0;
    for (size_t index = first; index < first + kSumLength; ++index) {
      const double quotient = values[index] / scale;
      const double lowest = std::rint(quotient - kQuotientError);
      const double highest = std::rint(quotient + kQuotientError);
      const double center = stored_scale * (lowest + highest) / 2;
      radius[index] = stored_scale * (highest - lowest) / 2 +
                      std::max(-lowest, highest) * scale_error +
                      (options.has_f16_sum ? kF16UnderflowError : 0);
      sum_error += values[index] - center;
      sum += values[index] = center;
    }
    if (!options.has_unquantized_sum) continue;
    for (double& entry : radius.subspan(first, kSumLength))
      entry += std::abs(sum_error) / kSumLength;
  }
  if (!std::isfinite(sum + scale_error) ||
      (options.has_f16_sum && std::abs(sum) + kQ8BlockSize * scale > kMaxF16)) {
    std::ranges::fill(values, 0);
    std::ranges::fill(radius, kNan);
  }
}

// Widens `radius` to cover any quantization of the group `values`, with either kind of sum.
void widen_by_quantization(std::span<const double> values, std::span<double> radius) {
  const double largest = get_max_magnitude(values) + get_max_magnitude(radius);
  const double error =
      largest / kQ8MaxCode + 4 * kF16Roundoff * largest + kQ8MaxCode * 2 * kF16UnderflowError;
  for (double& entry : radius) entry += kQ8BlockSize * largest > kMaxF16 ? kNan : error;
}

// Adds to `radius` the error of `rounding_count` roundings of `values` to f16, and `absolute`.
void widen_by_f16_roundings(std::span<const double> values, std::span<double> radius,
                            double rounding_count, double absolute) {
  const double relative = std::expm1(rounding_count * kF16Roundoff);
  for (size_t index = 0; index < values.size(); ++index) {
    const double magnitude = std::abs(values[index]) + radius[index];
    radius[index] += magnitude > kMaxF16 ? kNan : relative * magnitude + absolute;
  }
}

// Returns the largest number of keys that one query attends to.
double count_keys(const Operation& operation) {
  const Extents& shape = operation.inputs[1].type.shape;
  if (operation.op == Op::dense_attention) return static_cast<double>(shape[shape.size() - 2]);
  const std::vector<double> ranges = decode(operation.inputs[4]);
  double count = 0;
  for (size_t index = 0; index < ranges.size(); index += 3) {
    count = std::max(count, ranges[index + 2] - ranges[index + 1]);
  }
  return count;
}

}  // namespace

double widen_by_rounding(ElementType type, double value, double bound) {
  if (!std::isfinite(value)) return bound;
  const double widened = std::max(
      {bound, value - round_to(type, value - bound), round_to(type, value + bound) - value});
  return std::isfinite(widened + round_to(type, value)) ? widened : kNan;
}

size_t count_input_variants(const Operation& operation) {
  const Relaxations& relaxations = operation.relaxations;
  if (may_convert_activations(operation)) {
    if (operation.has_radius(0)) return 1;
    if (!is_scalar(operation.inputs[1].type.element)) return list_group_sizes(operation).size();
    return is_linear(operation.op) ? 2 : 1;
  }
  const bool is_relaxed = (is_attention(operation.op) && relaxations.f16_attention) ||
                          (operation.op == Op::rope && relaxations.rotation_error > 0) ||
                          (operation.op == Op::cache_write && relaxations.quantizes_activations &&
                           !is_scalar(operation.inputs[0].type.element));
  return is_relaxed ? 1 : 0;
}

InputVariant::InputVariant(const Operation& operation, std::optional<size_t> index)
    : operation_(operation),
      inputs_(operation.inputs.begin(), operation.inputs.end()),
      own_uncertainties_(inputs_.size()) {
  for (size_t input = 0; input < inputs_.size(); ++input) {
    uncertainties_.push_back(operation.uncertainties.empty() ? &own_uncertainties_[input]
                                                             : operation.uncertainties[input]);
  }
  Relaxations& relaxations = operation_.relaxations;
  if (may_convert_activations(operation)) {
    relax_activations(count_input_variants(operation) > 1 ? index : std::nullopt);
  }
  if (is_attention(operation.op) && relaxations.f16_attention) relax_to_f16_attention();
  if (operation.op == Op::rope) relax_rotation(relaxations.rotation_error);
  if (operation.op == Op::cache_write) relax_cache_rows();
  relaxations.rounds_activations = relaxations.quantizes_activations = relaxations.f16_attention =
      false;
  relaxations.rotation_error = 0;
  operation_.inputs = inputs_;
  operation_.uncertainties = uncertainties_;
}

void InputVariant::relax_activations(std::optional<size_t> index) {
  const ElementType type = inputs_[1].type.element;
  std::vector<double> values = decode(inputs_[0]);
  if (is_scalar(type) && index) {
    if (*index == 1) inputs_[0] = activations_ = encode({type, inputs_[0].type.shape}, values);
    return;
  }
  const std::span radius(get_mutable_radius(0));
  if (is_scalar(type)) {
    for (size_t element = 0; element < values.size(); ++element) {
      radius[element] = widen_by_rounding(type, values[element], radius[element]);
    }
    return;
  }

  // The library gets f32 values, also for a q8_activation.
  for (double& value : values) value = round_to(ElementType::f32, value);
  const bool is_on_gpu = operation_.kernel.uses_tensor_cores;
  // The codes of q8_0 are signed, so no kernel needs the activations' sum for it.
  const bool gpu_uses_sum = is_on_gpu && type != ElementType::q8_0;
  const QuantizationOptions options{
      gpu_uses_sum || type == ElementType::q4_1 || type == ElementType::q5_1, gpu_uses_sum};
  const size_t size = list_group_sizes(operation_)[index.value_or(0)];
  // A GPU may instead round the activations, and decode the weights, in f16.
  if (size == kUnquantized && is_on_gpu)
    widen_by_f16_roundings(values, radius, 4, kF16UnderflowError);
  for (size_t first = 0; first < values.size() && size != kUnquantized; first += size) {
    const std::span group = std::span(values).subspan(first, size);
    index ? quantize_group(group, radius.subspan(first, size), options)
          : widen_by_quantization(group, radius.subspan(first, size));
  }
  inputs_[0] = activations_ = encode({ElementType::f32, inputs_[0].type.shape}, values);
}

void InputVariant::relax_to_f16_attention() {
  // The queries may be scaled between two roundings.
  const double scale = std::abs(operation_.attributes.scale);
  widen_by_f16_roundings(decode(inputs_[0]), get_mutable_radius(0), 2,
                         kF16UnderflowError * (1 + (scale > 0 ? 1 / scale : 0)));
  if (inputs_[1].type.element != ElementType::f16) {
    widen_by_f16_roundings(decode(inputs_[1]), get_mutable_radius(1), 2, kF16UnderflowError);
  }
  // Each key may rescale the sum and add to it. That equals an error of each value.
  const double key_count = count_keys(operation_);
  const std::vector<double> values = decode(inputs_[2]);
  const double largest = std::min(get_max_magnitude(values), kMaxF16);
  const double underflow = key_count * (2 + largest) * kF16UnderflowError;
  std::vector<double>& radius = get_mutable_radius(2);
  widen_by_f16_roundings(values, radius, 2 * key_count + 3, underflow);
  for (size_t index = 0; index < values.size(); ++index) {
    if (key_count * std::abs(values[index]) > kMaxF16) radius[index] = kNan;
  }
}

void InputVariant::relax_rotation(double error) {
  const std::vector<double> cos_sin = decode(inputs_[1]);
  std::vector<double>& radius = get_mutable_radius(1);
  for (size_t index = 0; index < cos_sin.size(); ++index) {
    radius[index] += error * std::hypot(cos_sin[index], cos_sin[index ^ 1]);
  }
}

// A code that comes from the scale before its rounding to f16 is the code of a nearby value.
void InputVariant::relax_cache_rows() {
  const std::vector<double> rows = decode(inputs_[1]);
  std::vector<double>& radius = get_mutable_radius(1);
  for (size_t index = 0; index < rows.size(); ++index) {
    radius[index] +=
        kF16Roundoff * (std::abs(rows[index]) + radius[index]) + kQ8MaxCode * kF16UnderflowError;
  }
}

std::vector<double>& InputVariant::get_mutable_radius(size_t input) {
  Uncertainty& own = own_uncertainties_[input];
  if (uncertainties_[input] != &own) own = *uncertainties_[input];
  uncertainties_[input] = &own;
  own.radius.resize(inputs_[input].type.get_element_count());
  return own.radius;
}

}  // namespace temper::reference
