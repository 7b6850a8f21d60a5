// Every kernel that a driver can launch.
#pragma once

#include <variant>

#include "runtime/gpu/kernels/decode_attention.h"
#include "runtime/gpu/kernels/dense_attention.h"
#include "runtime/gpu/kernels/dot_tiles.h"
#include "runtime/gpu/kernels/elementwise.h"
#include "runtime/gpu/kernels/flash_attention.h"
#include "runtime/gpu/kernels/fused_matvec.h"
#include "runtime/gpu/kernels/gather.h"
#include "runtime/gpu/kernels/indexed_linear.h"
#include "runtime/gpu/kernels/matvec.h"
#include "runtime/gpu/kernels/mma_attention.h"
#include "runtime/gpu/kernels/operand_conversion.h"
#include "runtime/gpu/kernels/probe.h"
#include "runtime/gpu/kernels/quantize.h"
#include "runtime/gpu/kernels/quantized.h"
#include "runtime/gpu/kernels/quantized_batch.h"
#include "runtime/gpu/kernels/reductions.h"
#include "runtime/gpu/kernels/rows.h"
#include "runtime/gpu/kernels/selection.h"
#include "runtime/gpu/kernels/small_dot.h"
#include "runtime/gpu/kernels/sorting_top_k.h"
#include "runtime/gpu/kernels/tf32_split.h"
#include "runtime/gpu/kernels/vec4_heads.h"

namespace temper::gpu::kernels {

template <class... Blocks>
using KernelVariantForFormats = std::variant<
    // Reductions, indexing and experts.
    ScalarElementwise, AxisReduction<float>, AxisReduction<int32_t>, Cumsum<float>, Cumsum<int32_t>,
    StridedCopy, TakeAlongAxis, GroupTopK, HeapTopK, SortingTopK, DenseAttention,
    GroupIndexedLinear, IndexedQuantizedMatvec<Blocks>...,
    // The other ops.
    Elementwise<1>, Elementwise<4>, Rope, Softmax, Norm, Vec4RmsNorm, Gather, QuantizeActivations,
    Vec4QuantizeActivations, ClaimSlots, CacheWrite, GroupDot<1>, GroupDot<4>, FmaDot, Tf32Dot,
    Tf32x3Dot, VoltaF16Dot, TuringF16Dot, AmpereF16Dot, AmpereBf16Dot, FloatMatvec<float, 1>,
    FloatMatvec<float, 4>, FloatMatvec<Float16, 1>, FloatMatvec<Float16, 4>,
    FloatMatvec<BFloat16, 1>, FloatMatvec<BFloat16, 4>, QuantizedMatvec<Blocks>...,
    ArrangeActivations, QuantizedBatchMatmul<Blocks, 1>..., QuantizedBatchMatmul<Blocks, 4>...,
    GroupQuantizedMatvec, Dp4aMatmul, TuringInt8Matmul, PortableAttention, FlashAttention,
    DecodeAttention<Float16>, DecodeAttention<BFloat16>, MergeAttention, MmaAttention<64>,
    MmaAttention<128>, MmaAttention<256>, RecomputeNanQueries, ConvertRowsToF16, DequantizeToF16,
    RescaleProducts, SplitIntoBf16Pairs, SplitIntoTf32Terms, SmallFmaDot, SmallTf32Dot,
    SmallTf32x3Dot, SmallF16Dot, SmallBf16Dot, Vec4Rope, Vec4CacheWrite, FusedRows, FusedHeads,
    FusedMatvec<true>, FusedMatvec<false>, Probe>;

using KernelVariant =
    KernelVariantForFormats<blocks::Q4_0, blocks::Q4_1, blocks::Q5_0, blocks::Q5_1, blocks::Q8_0,
                            blocks::Q2_K, blocks::Q3_K, blocks::Q4_K, blocks::Q5_K, blocks::Q6_K,
                            blocks::Mxfp4, blocks::IQ4_NL, blocks::IQ4_XS>;

}  // namespace temper::gpu::kernels
