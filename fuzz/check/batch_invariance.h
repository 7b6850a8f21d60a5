// Checks that a token's output has the same bits however it was batched.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "fuzz/check/model_fixture.h"
#include "runtime/model/model.h"

namespace temper::fuzz {

// The output rows that a model gave for the last tokens of one sequence.
struct RecordedRows {
  // Appends the hash of `row`. It does not allocate if `row_hashes` has spare capacity.
  void add_row(std::span<const float> row);

  OutputKind output_kind = OutputKind::logits;
  std::vector<Token> tokens;
  std::vector<uint64_t> row_hashes;
};

// Computes `recorded` again as sequence 0 of `model`. Throws Failure if a row has other bits.
void check_rows_repeat(Model& model, const RecordedRows& recorded);

// For a case on the CPU: runs a seeded text through `model` in random chunks. It then repeats that
// and the `completions`, each alone, on a second model with another thread count, batch size and
// page size, and eagerly packed weights. For some cases on GPUs: compares two chunkings of a text
// on deterministic GPUs. `options` and `rig_options` are those of `model`. Throws Failure.
void check_batch_invariance(const ModelFixture& fixture, const ModelFile& file, Model& model,
                            ModelOptions options, const RigOptions& rig_options,
                            std::span<const RecordedRows> completions);

}  // namespace temper::fuzz
