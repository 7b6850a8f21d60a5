// Phi-3 and Phi-4: one matrix for queries, keys and values, and one for the gate and up matrices.
#include "reference/models/decoder.h"
#include "reference/models/stored_tensors.h"

namespace temper::reference {
namespace {

Array apply_feed_forward(const ReferenceModel& layer, const Array& x) {
  if (layer.has_matrix({"ffn_gate", "mlp.gate_proj"})) return layer.apply_gated_ffn(x, silu);
  const StoredTensor& fused =
      layer.get_file().get_tensor(layer.get_tensor_name({"ffn_up", "mlp.gate_up_proj"}, "weight"));
  const int64_t size = get_row_count(fused.type) / 2;
  const Array gate = layer.multiply(x, select_entries(fused, 0, 0, size));
  const Array up = layer.multiply(x, select_entries(fused, 0, size, size));
  return layer.linear(silu(gate) * up, {"ffn_down", "mlp.down_proj"});
}

}  // namespace

Array run_phi3(const ReferenceModel& model) {
  return Decoder{.head_dim = model.get_hyperparameters().get_head_dim(),
                 .get_window = get_uniform_window,
                 .default_epsilon = 1e-5,
                 .feed_forward = apply_feed_forward}
      .run(model);
}

}  // namespace temper::reference
