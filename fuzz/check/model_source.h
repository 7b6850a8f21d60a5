// The model of a case: unmodified for the reference, and with the case's corruption for the
// runtime.
#pragma once

#include <optional>
#include <string>

#include "fuzz/case/model_case.h"
#include "runtime/base/file.h"
#include "runtime/formats/model_file.h"

namespace temper::fuzz {

class ModelSource {
 public:
  // Builds the model, and writes its files if `model` asks for any.
  ModelSource(const ModelCase& model, uint64_t seed);

  // Returns the in-memory model, without the corruption.
  const ModelFile& get_unmodified() const { return unmodified_; }
  // Returns the model as the runtime gets it: corrupted, and read from its files if it has any.
  ModelFile open() const;

  // Returns a model with the vocabulary, which a directory lacks.
  const ModelFile& get_vocabulary_file() const { return synthetic_; }

  // If the runtime must reject the model: a substring that the error message must contain.
  const std::optional<std::string>& get_expected_error_substring() const {
    return expected_error_substring_;
  }

 private:
  ModelFile corrupt_contents(const ModelCase& model);
  void write_files(const ModelCase& model);

  std::optional<std::string> expected_error_substring_;
  std::optional<TemporaryDirectory> directory_;
  std::string path_;
  ModelFile synthetic_;
  ModelFile unmodified_;
  ModelFile corrupted_;
};

}  // namespace temper::fuzz
