// For tests of models.
#pragma once

#include <cmath>
#include <functional>
#include <span>
#include <vector>

#include "runtime/base/random.h"
#include "runtime/model/model.h"
#include "runtime/model/synthetic/synthetic.h"

namespace temper {

// Maximum relative RMS errors between the logits of two implementations.
inline constexpr double kFloatTolerance = 0.01;
inline constexpr double kQuantizedTolerance = 0.05;

// Returns the relative RMS error of `actual`. If the sizes differ, returns NaN, which fails every
// comparison.
template <class Actual, class Expected>
double compute_relative_error(const Actual& actual, const Expected& expected) {
  if (actual.size() != expected.size()) return NAN;
  double errors = 0;
  double squares = 0;
  for (size_t index = 0; index < actual.size(); ++index) {
    const double expected_value = expected[index];
    errors += (actual[index] - expected_value) * (actual[index] - expected_value);
    squares += expected_value * expected_value;
  }
  return std::sqrt(errors / squares);
}

// Returns `count` tokens that are in every synthetic vocabulary.
inline std::vector<Token> make_random_tokens(size_t count, uint64_t seed = 1) {
  Random random(seed);
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = static_cast<Token>(random.next_in_range(3, 511));
  return tokens;
}

// Returns one row for each of `tokens`: logits, or an encoder's hidden states.
inline std::vector<float> compute_all_rows(Model& model, std::span<const Token> tokens,
                                           size_t sequence = 0) {
  std::vector<float> rows;
  model.forward_in_batches(
      {sequence, tokens, tokens.size()},
      [&](std::span<const float> row) { rows.insert(rows.end(), row.begin(), row.end()); },
      {.output_kind = model.get_config().is_encoder ? OutputKind::hidden : OutputKind::logits});
  return rows;
}

inline ModelFile edit_model(
    const ModelFile& file, const std::function<void(Metadata&, std::vector<StoredTensor>&)>& edit) {
  Metadata metadata = file.get_metadata();
  std::vector<StoredTensor> tensors(file.get_tensors().begin(), file.get_tensors().end());
  edit(metadata, tensors);
  ModelFile result(file.get_format(), std::move(metadata));
  for (StoredTensor& tensor : tensors) result.add_tensor(std::move(tensor));
  return result;
}

inline StoredTensor make_filled_tensor(std::string name, const Extents& shape, float value) {
  return {std::move(name), {ElementType::f32, shape}, [=] {
            return SharedBytes::from_container(std::vector<float>(shape.get_product(), value));
          }};
}

// Returns a copy of `file` in which `tensor` is added, or replaces the tensor of the same name.
inline ModelFile replace_tensor(const ModelFile& file, const StoredTensor& tensor) {
  return edit_model(file, [&](Metadata&, std::vector<StoredTensor>& tensors) {
    std::erase_if(tensors, [&](const StoredTensor& old) { return old.name == tensor.name; });
    tensors.push_back(tensor);
  });
}

template <class T>
ModelFile replace_key(const ModelFile& file, const std::string& key, const T& value) {
  return edit_model(file, [&](Metadata& metadata, auto&) { metadata.set(key, value); });
}

}  // namespace temper
