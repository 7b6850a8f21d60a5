// The BERT-style encoder, for embeddings: bidirectional attention, and a layer norm after each
// residual sum.
#pragma once

#include "runtime/model/architectures/architecture.h"
#include "runtime/model/hyperparameters.h"

namespace temper {

// Returns the graph functions but `build_feed_forward`, and the token and token type embeddings.
// Position embeddings are added if the architecture has the role "position_embd".
Architecture make_common_encoder();

// Marks `config` as that of an encoder, and reads its epsilon and its token type count.
void read_encoder_settings(const Hyperparameters& hyperparameters, ModelConfig& config,
                           double default_epsilon = 1e-12);

}  // namespace temper
