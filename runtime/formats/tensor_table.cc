#include "runtime/formats/tensor_table.h"

#include <algorithm>

#include "runtime/base/arithmetic.h"
#include "runtime/base/error.h"
#include "runtime/formats/printable.h"
#include "runtime/graph/visit_type.h"

namespace temper {
namespace {

// No element is wider than 8 bytes, so a tensor of this many values stays within kMaxTensorBytes.
constexpr uint64_t kMaxValueCount = kMaxTensorBytes / 8;

size_t get_alignment(ElementType type) {
  return is_scalar(type) ? static_cast<size_t>(get_block_bytes(type)) : alignof(Float16);
}

void swap_byte_order(ElementType type, std::span<std::byte> bytes) {
  const auto stride = static_cast<size_t>(get_block_bytes(type));
  const auto swap_field = [&](size_t offset, size_t size) {
    for (size_t start = offset; start < bytes.size(); start += stride) {
      std::ranges::reverse(bytes.subspan(start, size));
    }
  };
  if (is_scalar(type)) return swap_field(0, stride);
  visit_quantized(type, [&]<class Block>(std::type_identity<Block>) {
    swap_field(offsetof(Block, scale), sizeof(Block::scale));
    if constexpr (std::is_same_v<Block, blocks::IQ4_XS>) {
      swap_field(offsetof(Block, group_high_bits), sizeof(Block::group_high_bits));
    }
    if constexpr (Block::kHasMinimum) swap_field(offsetof(Block, minimum), sizeof(Float16));
  });
}

// Returns the `mapped` bytes, aligned and little-endian, copying them only if necessary. Destroying
// the result releases the mapped pages.
SharedBytes read_mapped_tensor(const SharedBytes& mapped, ElementType type,
                               TensorTable::ByteOrder order) {
  const auto release = [mapped](const void*) { release_pages(mapped.span); };
  SharedBytes lease = {mapped.span, std::shared_ptr<const void>(mapped.span.data(), release),
                       mapped.is_mapped};
  const bool is_aligned =
      reinterpret_cast<uintptr_t>(mapped.span.data()) % get_alignment(type) == 0;
  if (is_aligned && order == TensorTable::ByteOrder::little) return lease;
  std::vector<std::byte> copy(lease.span.begin(), lease.span.end());
  if (order == TensorTable::ByteOrder::big) swap_byte_order(type, copy);
  return SharedBytes::from_container(std::move(copy));
}

}  // namespace

void TensorTable::throw_invalid(std::string_view name, std::string_view problem) const {
  fail(ErrorCode::invalid_model, "{}: tensor '{}' {}", path_, make_printable(name), problem);
}

uint64_t TensorTable::add_tensor(std::string_view name, const StoredType& type,
                                 std::span<const uint64_t> shape, uint64_t offset) {
  if (shape.size() > kMaxRank) {
    throw_invalid(name, fmt::format("has {} axes; the limit is {}", shape.size(), kMaxRank));
  }
  Extents extents;
  uint64_t value_count_bound = 1;
  for (const uint64_t extent : shape) {
    value_count_bound =
        checked_multiply(value_count_bound, std::max<uint64_t>(extent, 1)).value_or(UINT64_MAX);
    if (value_count_bound > kMaxValueCount)
      throw_invalid(name, fmt::format("has an impossible extent of {}", extent));
    extents.push_back(static_cast<int64_t>(extent));
  }
  const uint64_t row_length = shape.empty() ? 1 : shape.back();
  if (row_length % type.block_value_count != 0) {
    throw_invalid(name, fmt::format("has rows of {} values, but the block size of {} is {}",
                                    row_length, type.name, type.block_value_count));
  }
  const uint64_t bytes =
      static_cast<uint64_t>(extents.get_product()) / type.block_value_count * type.block_bytes;
  if (offset > static_cast<uint64_t>(kMaxTensorBytes)) {
    throw_invalid(name, fmt::format("has an impossible offset of {}", offset));
  }
  entries_.push_back({std::string(name), type, extents, offset, bytes});
  data_bytes_ = std::max(data_bytes_, offset + bytes);
  return bytes;
}

void TensorTable::check_byte_ranges(uint64_t file_bytes, uint64_t data_start) const {
  std::vector<const Entry*> by_offset;
  for (const Entry& entry : entries_) {
    if (entry.bytes > 0) by_offset.push_back(&entry);
  }
  std::ranges::sort(by_offset, {}, &Entry::offset);
  const Entry* previous = nullptr;
  for (const Entry* entry : by_offset) {
    if (data_start + entry->offset + entry->bytes > file_bytes) {
      throw_invalid(
          entry->name,
          fmt::format("exceeds the end of the file, which is truncated: {} bytes are missing",
                      data_start + data_bytes_ - file_bytes));
    }
    if (previous != nullptr && previous->offset + previous->bytes > entry->offset) {
      throw_invalid(entry->name, fmt::format("overlaps '{}'", make_printable(previous->name)));
    }
    previous = entry;
  }
}

void TensorTable::add_to_model(const SharedBytes& file, uint64_t data_start, ByteOrder order,
                               ModelFile& model) const {
  check_byte_ranges(file.span.size(), data_start);
  model.add_mapped_files({&file, 1});
  for (const Entry& entry : entries_) {
    const SharedBytes bytes =
        file.subspan(entry.bytes > 0 ? data_start + entry.offset : 0, entry.bytes);
    if (!entry.type.element) {
      model.add_unsupported_tensor(entry.name, std::string(entry.type.name), {entry.shape, bytes});
      continue;
    }
    const ElementType element = *entry.type.element;
    model.add_tensor({entry.name, {element, entry.shape}, [bytes, element, order] {
                        return read_mapped_tensor(bytes, element, order);
                      }});
  }
}

}  // namespace temper
