// The rules give the same types as llama.cpp's mixes of the same names.
#include "runtime/quantize/mix.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <string>

#include "runtime/base/error.h"
#include "runtime/base/letter_case.h"

namespace temper {
namespace {

using enum ElementType;
using enum Mix::Size;

constexpr auto kMixes = std::to_array<Mix>({
    {"f32", f32, 0},
    {"f16", f16, 1},
    {"bf16", bf16, 32},
    {"q8_0", q8_0, 7},
    {"q6_k", q6_k, 18},
    {"q5_k_m", q5_k, 17, medium},
    {"q5_k_s", q5_k, 16},
    {"q5_1", q5_1, 9},
    {"q5_0", q5_0, 8},
    {"q4_k_m", q4_k, 15, medium},
    {"q4_k_s", q4_k, 14},
    {"q4_1", q4_1, 3},
    {"q4_0", q4_0, 2},
    {"iq4_nl", iq4_nl, 25},
    {"iq4_xs", iq4_xs, 30},
    {"mxfp4", mxfp4, 38},
    {"q3_k_l", q3_k, 13, large},
    {"q3_k_m", q3_k, 12, medium},
    {"q3_k_s", q3_k, 11},
    {"q2_k", q2_k, 10},
});

// Returns true for the first and last eighth of the layers, and every third layer between.
bool uses_more_bits(int64_t layer, int64_t layer_count) {
  return layer < layer_count / 8 || layer >= 7 * layer_count / 8 ||
         (layer - layer_count / 8) % 3 == 2;
}

// Returns the type of the attention output matrix, which is also the default of
// choose_sensitive_type().
ElementType choose_upgraded_type(const Mix& mix) {
  if (mix.base == q2_k) return q3_k;
  if (mix.base != q3_k || mix.size == small) return mix.base;
  return mix.size == medium ? q4_k : q5_k;
}

// Returns the type of a value or down matrix, whose errors matter most.
ElementType choose_sensitive_type(const Mix& mix, bool is_value, int64_t layer,
                                  const MixContext& model) {
  if (mix.base == q2_k && is_value && model.query_heads_per_key >= 4) return q4_k;
  if ((mix.base == iq4_nl || mix.base == iq4_xs) &&
      (is_value ? model.query_heads_per_key >= 4 : layer < model.layer_count / 8))
    return q5_k;
  if (mix.base == q3_k && mix.size == medium && layer < (is_value ? 2 : model.layer_count / 16))
    return q5_k;
  if (mix.base == q4_k && mix.size == small && layer < (is_value ? 4 : model.layer_count / 8))
    return q5_k;
  if (mix.base != q3_k && mix.size == medium && uses_more_bits(layer, model.layer_count))
    return q6_k;
  return choose_upgraded_type(mix);
}

ElementType choose_fused_attention_type(const Mix& mix) {
  if (mix.size == small) return mix.base;
  if (mix.base == q3_k) return q4_k;
  return mix.base == q4_k ? q5_k : q6_k;
}

// Returns the type of the layer matrix `tensor`.
ElementType choose_layer_type(const Mix& mix, std::string_view tensor, const MixContext& model) {
  constexpr std::string_view kLayer = "blk.";
  int64_t layer = 0;
  if (tensor.starts_with(kLayer)) {
    std::from_chars(tensor.data() + kLayer.size(), tensor.data() + tensor.size(), layer);
  }
  const bool is_value = tensor.ends_with(".attn_v.weight");
  // In Mixtral, attention is too small a part of the weights to be worth fewer bits.
  const bool is_mixtral = model.expert_count == 8;
  if (is_mixtral && (is_value || tensor.ends_with(".attn_k.weight"))) return q8_0;
  if (is_value || tensor.ends_with(".ffn_down.weight") ||
      tensor.ends_with(".ffn_down_exps.weight")) {
    return choose_sensitive_type(mix, is_value, layer, model);
  }
  if (tensor.ends_with(".attn_qkv.weight")) return choose_fused_attention_type(mix);
  if (!tensor.ends_with(".attn_output.weight")) return mix.base;
  constexpr std::array kUpgradedInMixtral = {q2_k, q3_k, q4_k, iq4_nl, iq4_xs};
  if (is_mixtral && std::ranges::count(kUpgradedInMixtral, mix.base) > 0) return q5_k;
  return choose_upgraded_type(mix);
}

// Returns `type`, or a format of at least its precision whose block size divides `column_count`.
ElementType choose_fallback_type(ElementType type, int64_t column_count) {
  if (column_count % get_block_size(type) == 0) return type;
  if (column_count % get_block_size(q8_0) != 0) return f16;
  if (type == q6_k) return q8_0;
  if (type == q5_k) return q5_1;
  if (type == iq4_xs) return iq4_nl;
  return type == q4_k ? q5_0 : q4_0;
}

}  // namespace

bool is_expert_matrix(std::string_view tensor) { return tensor.ends_with("_exps.weight"); }

bool is_quantizable(std::string_view tensor, const Extents& shape) {
  constexpr std::array kExact = {"norm.weight", "position_embd.weight", "token_types.weight",
                                 "ffn_gate_inp.weight"};
  return shape.size() >= 2 && tensor.ends_with(".weight") &&
         std::ranges::none_of(kExact, [&](const char* end) { return tensor.ends_with(end); });
}

ElementType Mix::choose_type(std::string_view tensor, const Extents& shape,
                             const MixContext& model) const {
  if (!is_quantizable(tensor, shape)) return f32;
  if (is_float(base)) return base;
  ElementType type = base;
  if (base == mxfp4 && model.expert_count > 0) {
    type = is_expert_matrix(tensor) ? mxfp4 : q8_0;
  } else if (tensor == (model.tied_output ? "token_embd.weight" : "output.weight")) {
    type = base == q8_0 ? q8_0 : q6_k;
  } else {
    type = choose_layer_type(*this, tensor, model);
  }
  return choose_fallback_type(type, shape.back());
}

std::span<const Mix> list_mixes() { return kMixes; }

const Mix& find_mix(std::string_view name) {
  const std::string requested = to_lower_case(name);
  std::string choices;
  for (const Mix& mix : kMixes) {
    if (mix.name == requested || mix.name == requested + "_m") return mix;
    choices += fmt::format(" {}", mix.name);
  }
  fail(ErrorCode::invalid_argument, "there is no type '{}'; the types are{}", name, choices);
}

}  // namespace temper
