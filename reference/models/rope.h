// Rotary position embeddings (RoPE): the rotation frequency of each pair of a head.
#pragma once

#include <complex>
#include <string_view>
#include <vector>

#include "runtime/formats/model_file.h"
#include "runtime/graph/op.h"

namespace temper::reference {

struct RopeSpec {
  std::vector<double> frequencies;  // In radians per position.
  double magnitude = 1;
  RopePairing pairing = RopePairing::halves;

  // Returns the factor by which `pair`, as a complex number, is multiplied at `position`.
  std::complex<double> compute_rotation(int64_t position, size_t pair) const {
    return std::polar(1.0, static_cast<double>(position) * frequencies[pair]) * magnitude;
  }

  void scale_linearly(double factor) {
    for (double& frequency : frequencies) frequency /= factor;
  }
};

RopeSpec make_unscaled_rope(int64_t rotary_dim, double base);

// Reads the base and the scaling from `file`, with `default_base` as the fallback. For a
// config.json with settings by layer type, `layer_type` is "full_attention" or "sliding_attention".
// LongRoPE depends on the `context_length` of the run.
RopeSpec read_rope(const ModelFile& file, int64_t head_dim, double default_base,
                   std::string_view layer_type = "", int64_t context_length = 0);

}  // namespace temper::reference
