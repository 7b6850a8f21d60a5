// FloatRoutines: the register tiles of float matmuls.

#include <type_traits>

#include "runtime/base/arithmetic.h"
#include "runtime/cpu/simd/routines.h"
#include "runtime/cpu/simd/targets.h"
#include "runtime/graph/visit_type.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/floats.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {
namespace {

// What a matmul prefetches.
enum class Prefetch { none, own_panel, next_panel };

// kRows x kVectors sums stay in registers for the whole depth. More than two vectors span panels.
template <class T, int kRows, int kVectors, Prefetch kPrefetch>
void multiply_tile(const PanelMatmul& matmul, int64_t first_row) {
  const int64_t row_stride = matmul.row_stride;
  const int64_t depth_stride = matmul.depth_stride;
  const int64_t out_stride = matmul.out_stride;
  const int64_t panel_stride = matmul.panel_stride;
  const int64_t panel_values = matmul.depth * kPanelWidth;
  const float* left = matmul.left + first_row * row_stride;
  float* out = matmul.out + first_row * out_stride;

  Floats sums[kRows][kVectors];
  TEMPER_UNROLL
  for (int index = 0; index < kRows * kVectors; ++index) {
    const float* from = out + index / kVectors * out_stride + index % kVectors * kLanes;
    sums[index / kVectors][index % kVectors] = matmul.accumulate ? load(from) : hn::Zero(kF32);
  }
  // Each tile prefetches a part of the next panel.
  int64_t prefetch_offset = 0;
  int64_t prefetch_step = 0;
  if constexpr (kPrefetch == Prefetch::next_panel) {
    const auto prefetch_bytes_per_row =
        divide_rounding_up<int64_t>(kPanelWidth * sizeof(T), matmul.row_count);
    prefetch_offset = matmul.next_panel_offset + first_row * prefetch_bytes_per_row * matmul.depth;
    prefetch_step = kRows * prefetch_bytes_per_row;
    TEMPER_UNROLL
    for (int row = kRows; row < 2 * kRows; ++row) {
      prefetch<kPanelWidth * sizeof(float)>(reinterpret_cast<const std::byte*>(out),
                                            row * out_stride * int64_t{sizeof(float)});
    }
  }
  const auto* panel = static_cast<const T*>(matmul.panel);
  for (int64_t at = 0, steps = matmul.depth; steps > 0; --steps, at += panel_stride) {
    if constexpr (kPrefetch == Prefetch::next_panel)
      prefetch<kCacheLine>(reinterpret_cast<const std::byte*>(panel),
                           prefetch_offset += prefetch_step);
    Floats right[kVectors];
    TEMPER_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      const T* from = panel + at + vector / 2 * panel_values + vector % 2 * kLanes;
      if (kPrefetch == Prefetch::own_panel && vector % 2 == 0) {
        prefetch<kPanelWidth * sizeof(T)>(
            reinterpret_cast<const std::byte*>(from),
            kVectors > 2 ? kStreamPrefetchDistance : kSingleStreamPrefetchDistance);
      }
      right[vector] = load(from);
    }
    TEMPER_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Floats factor = splat(left[row * row_stride]);
      TEMPER_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        sums[row][vector] = hn::MulAdd(factor, right[vector], sums[row][vector]);
      }
    }
    left += depth_stride;
  }
  TEMPER_UNROLL
  for (int index = 0; index < kRows * kVectors; ++index) {
    float* to = out + index / kVectors * out_stride + index % kVectors * kLanes;
    store(sums[index / kVectors][index % kVectors], to);
  }
}

template <class T, int kVectors, Prefetch kPrefetch>
void multiply(const PanelMatmul& matmul) {
  const int64_t full_tile_rows = count_full_tile_rows(matmul.row_count);
  int64_t row = 0;
  for (; row < full_tile_rows; row += kTileRows) {
    multiply_tile<T, kTileRows, kVectors, kPrefetch>(matmul, row);
  }
  for (; row + 4 <= matmul.row_count; row += 4)
    multiply_tile<T, 4, kVectors, kPrefetch>(matmul, row);
  switch (matmul.row_count - row) {
    case 1: return multiply_tile<T, 1, kVectors, kPrefetch>(matmul, row);
    case 2: return multiply_tile<T, 2, kVectors, kPrefetch>(matmul, row);
    case 3: return multiply_tile<T, 3, kVectors, kPrefetch>(matmul, row);
    default: return;
  }
}

// Only a panel's first tile would read from memory, so with several tiles they prefetch the next
// panel.
template <class T>
void multiply_uncached(const PanelMatmul& matmul) {
  if (matmul.row_count <= 4 || matmul.row_count == kTileRows)
    return multiply<T, 2, Prefetch::own_panel>(matmul);
  PanelMatmul shared = matmul;
  shared.next_panel_offset = matmul.depth * kPanelWidth * int64_t{sizeof(T)};
  multiply<T, 2, Prefetch::next_panel>(shared);
}

template <class T>
void multiply_streams(const PanelMatmul& matmul) {
  multiply_tile<T, 1, 2 * kStreamCount, Prefetch::own_panel>(matmul, 0);
}

PanelRoutines get_panel_routines(ElementType type) {
  return visit_float(type, []<class T>(std::type_identity<T>) {
    return PanelRoutines{multiply<T, 2, Prefetch::none>, multiply<T, 1, Prefetch::none>,
                         multiply<T, 2, Prefetch::next_panel>, multiply_uncached<T>,
                         multiply_streams<T>};
  });
}

void copy_rows(const float* from, int64_t stride, int64_t rows, float* panel) {
  for (int64_t row = 0; row < rows; ++row) {
    store(load(from + row * stride), panel + row * kPanelWidth);
    store(load(from + row * stride + kLanes), panel + row * kPanelWidth + kLanes);
  }
}

const FloatRoutines& get_routines() {
  static_assert(kPanelWidth <= kMaxPanelWidth);
  static constexpr FloatRoutines kRoutines{kPanelWidth, kStreamCount, get_panel_routines,

                                           copy_rows};
  return kRoutines;
}

}  // namespace
}  // namespace temper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace temper::cpu {

const FloatRoutines& get_float_routines(InstructionSet set) {
  return TEMPER_VERSION_FOR(set, get_routines)();
}

}  // namespace temper::cpu
#endif
