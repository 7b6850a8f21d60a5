// A model file, validated against its architecture.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "runtime/model/architectures/architecture.h"

namespace temper {

// Reads and validates the settings of `file`, which need not have its tensors. Does not set
// `vocabulary_size` and `tied_output`. Throws `invalid_model` or `unsupported`, naming the key.
ModelConfig read_model_config(const ModelFile& file);

// Everything that a graph is built from. It does not refer to the ModelFile. It reads weights only
// to tell whether a directory's output matrix is a copy of its tied embedding matrix.
struct ModelSpec {
  // Throws `invalid_model` or `unsupported`, naming the key or tensor. Also rejects a layer tensor
  // that the architecture does not use, because ignoring it would change the results.
  explicit ModelSpec(const ModelFile& file);

  Architecture architecture;
  ModelConfig config;
  std::map<std::string, StoredTensor, std::less<>>
      tensors;  // Keyed by role, such as "blk.0.attn_q.weight".
};

}  // namespace temper
