// Converts a GGUF model's tensors to other formats. The returned models convert a tensor lazily,
// and write_gguf() keeps only a few of its rows in memory. `pool` must outlive them.
//
// Reading a tensor with a non-finite weight throws `invalid_model`, naming the tensor.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "runtime/base/thread_pool.h"
#include "runtime/formats/model_file.h"
#include "runtime/quantize/mix.h"

namespace temper {

// Maps a matrix name to the importance of each column: positive, with a mean of about 1. An
// unlisted matrix has uniform importance.
using Importance = std::map<std::string, std::vector<float>, std::less<>>;

ModelFile quantize(const ModelFile& model, const Mix& mix, ThreadPool& pool,
                   const Importance& importance = {});

// Converts each tensor of `model` to the corresponding entry of `types`. `mix` sets
// general.file_type.
ModelFile convert_tensors(const ModelFile& model, std::span<const ElementType> types,
                          const Mix& mix, ThreadPool& pool, const Importance& importance = {});

// Returns the most accurate model that `fits` accepts, by the errors measured on each tensor.
// `fits` must not read tensors. If it rejects even the smallest model, throws `invalid_argument`
// with that model's size.
ModelFile quantize_adaptively(const ModelFile& model,
                              const std::function<bool(const ModelFile&)>& fits, ThreadPool& pool,
                              const Importance& importance = {});

// Whether quantizing may change the tensor's type. Vision and audio towers stay as they are.
bool is_convertible(const StoredTensor& tensor);

// Decodes rows of `tensor` from `first_row` into `values`. `bytes` is the result of tensor.read().
// Throws `invalid_model` if a value is not finite.
void read_rows(const StoredTensor& tensor, const SharedBytes& bytes, int64_t first_row,
               std::span<float> values);

// Throws as read_rows() does if any value of `tensor` is not finite, without decoding its blocks.
void require_finite(const StoredTensor& tensor, const SharedBytes& bytes);

}  // namespace temper
