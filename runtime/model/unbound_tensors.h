// The tensors of a model file that are not yet bound to a role. Files store the same matrices
// fused, interleaved, transposed or one per expert; the functions here rewrite them to one tensor
// per role. A rewritten tensor is computed when it is read, and its StoredTensor::name shows its
// source, as in "blk.0.attn_qkv.weight[0:256]".
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/formats/model_file.h"

namespace temper {

// Every name passed to a member is relative to the current prefix. A member that requires a tensor
// throws `invalid_model` if it is missing or has a shape that the operation does not accept.
class UnboundTensors {
 public:
  struct Part {
    std::string name;
    int64_t extent;
  };

  // `file` must outlive this.
  explicit UnboundTensors(const ModelFile& file);

  bool is_gguf() const { return file_.get_format() == ModelFormat::gguf; }
  void set_prefix(std::string prefix) { prefix_ = std::move(prefix); }
  std::string get_full_name(std::string_view name) const { return prefix_ + std::string(name); }
  bool contains(std::string_view name) const;
  // Returns the remaining tensors, by their full names.
  const std::map<std::string, StoredTensor, std::less<>>& get_remaining() const { return tensors_; }

  // Removes and returns the tensor `name`, which must have `shape`.
  StoredTensor take(std::string_view name, const Extents& shape);

  // Does nothing unless `from` is present and `to` is not.
  void rename(std::string_view from, std::string_view to);
  // Replaces `name` by `parts`, which are consecutive ranges along `axis`.
  void split(std::string_view name, size_t axis, std::span<const Part> parts);
  // Replaces `name` by its even and its odd entries along axis 1.
  void deinterleave(std::string_view name, std::string_view even_name, std::string_view odd_name);
  // Replaces `count` tensors, named by `pattern` with an index for its '*', by the tensor `to`,
  // which has one more leading axis. Does nothing if the first is absent.
  void stack(std::string_view pattern, int64_t count, std::string_view to);
  // Swaps the last two axes of `name`, a float tensor of rank 3.
  void transpose(std::string_view name);
  // Replaces the U8 tensors `name`_blocks and `name`_scales by the mxfp4 tensor `name`.
  void merge_mxfp4(std::string_view name);

 private:
  StoredTensor take(std::string_view name);
  void insert(std::string_view name, StoredTensor tensor);
  [[noreturn]] void throw_invalid(const StoredTensor& tensor, std::string_view expected) const;

  const ModelFile& file_;
  std::string prefix_;
  std::map<std::string, StoredTensor, std::less<>> tensors_;
};

// Returns the tensor `name` of `shape` that consists of the bytes of `parts`, in order. Throws
// `unsupported` if their element types differ.
StoredTensor concatenate_tensors(std::string name, const Extents& shape,
                                 std::vector<StoredTensor> parts);

}  // namespace temper
