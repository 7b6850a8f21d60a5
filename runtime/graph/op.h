// The operations, and the contract that every kernel and the reference implement for each.
//
// Unless an op says otherwise, all of its inputs have one type, and its result has that type. A
// "float" is f32, f16 or bf16, and for the ops that read any strides also f8_e4m3 or f8_e5m2. Float
// arithmetic is IEEE f32, with subnormals, and sums may be taken in any order. A narrower result is
// rounded once, to nearest even; on overflow it is infinite, or NaN in f8_e4m3, which has no
// infinity. i32 arithmetic wraps. Any extent may be 0. A negative `axis`, or entry in the `axes` of
// a reduction, counts from the last axis.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "runtime/graph/tensor.h"

namespace temper {

enum class Op : uint8_t {
  // Leaves, declared by `type` and `shape`.
  input,    // Supplied from host memory at each run. Any scalar type.
  weights,  // [rows, width] or [experts, rows, width], persistent on one device in that device's
            // packed layout. Only `linear`, `indexed_linear` and `gather` read it, on that device.
  state,    // Persistent on one device across runs: a KV cache. A float type or q8_0.

  // Views of scalar types, with NumPy semantics. Devices never receive them: a view that must be
  // materialized becomes a `cast` to its own type.
  permute,  // `axes`
  slice,    // `start`, `stop`
  reshape,  // `shape`

  // These read inputs with any strides.

  // To `type`: any scalar type to any other, or f32 to q8_activation. To bool it is x != 0. From a
  // float to i32 it truncates and saturates, and NaN becomes 0. From i32 it converts to f32 first.
  cast,

  // Elementwise, with NumPy's broadcasting. Switches take `add ... gelu_erf` as one range.
  add,      // Any scalar type. Logical or, for bool.
  sub,      // Floats or i32.
  mul,      // Any scalar type. Logical and, for bool.
  maximum,  // Any scalar type. NaN if either input is NaN. Of +0 and -0 it yields either.
  minimum,  // Likewise.
  less,     // Any scalar type -> bool. False if either input is NaN.
  where,    // (condition bool, x, y), of any scalar type: x where the condition is true, else y.
  relu,     // maximum(x, 0), of floats or i32.
  // These take floats. They also take i32 and bool, which they convert to f32, and then yield f32.
  div,
  exp,
  log,
  sqrt,
  rsqrt,  // 1 / sqrt(x)
  tanh,
  sigmoid,  // 1 / (1 + exp(-x))
  // These take floats only.
  silu,       // x / (1 + exp(-x))
  gelu_tanh,  // x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3)))
  gelu_erf,   // x / 2 * (1 + erf(x / sqrt(2)))

  softmax,  // exp(x - max) / sum, over the last axis of a float tensor of rank 1 or more.

  // Reductions of any scalar type over the distinct `axes`, which remain with extent 1.
  sum,   // Of bool it is the i32 count. Of no elements it is 0.
  mean,  // Converts i32 and bool to f32, and then yields f32. Of no elements it is NaN.
  max,   // NaN if any element is NaN. An axis of extent 0 in `axes` is an error.

  cumsum,  // Inclusive prefix sums along `axis`, of any scalar type. Of bool they are i32.
  // Joins 1 to kMaxArity tensors of a scalar type along `axis`. Their other extents are equal.
  concat,
  // Any scalar type [..., width] -> i32 [..., `k`], with k <= width: the indices of the largest
  // values of each row, largest first, and the lower index first on a tie. -0 equals +0, and NaNs
  // equal each other and exceed every number.
  top_k,
  // (x of any scalar type, indices i32), of one rank: NumPy's take_along_axis along `axis`. The
  // other axes broadcast. A negative index counts from the end, and one outside -extent..extent - 1
  // yields NaN, or 0 for i32 and bool.
  take_along_axis,
  // (queries [..., heads, query_count, head_dim], keys [..., KV heads, key_count, head_dim], values
  // [..., KV heads, key_count, value_dim], optionally mask, and after it optionally sinks f32
  // [heads]) -> [..., heads, query_count, value_dim], of the queries' type. The first three are
  // floats of one rank, at least 2; at rank 2 there is one head. Keys and values have one type,
  // which may differ from that of the queries, and batch extents that broadcast to those of the
  // queries. Heads, scores and sinks are as in `attention`. The mask, of any float type, broadcasts
  // to [..., heads, query_count, key_count] and is added to the scores after `softcap`; a bool mask
  // adds 0 where true and -inf where false. A query with no score above -inf yields zeros. If a
  // query has a mask of -inf and meets an input that is not finite, its result is unspecified.
  dense_attention,
  dot,  // NumPy's matmul of two floats, at any rank from 1. The result is f32.

  // These read contiguous inputs, which may start at any element, and yield f32.

  // (x f32 [..., width], weight f32 [width]): x / sqrt(mean(x^2) + `epsilon`) * weight.
  rms_norm,
  // (x, weight, bias f32 [width]): (x - mean) / sqrt(variance + `epsilon`) * weight + bias.
  layer_norm,
  // (x f32 [tokens, heads, head_dim], cos_sin f32 [tokens, pairs, 2]), with 2 * pairs <= head_dim.
  // Each pair (a, b), chosen by `pairing`, becomes (a c - b s, a s + b c), where (c, s) is its
  // entry in cos_sin. The rest of a head is copied. The model computes the angles once per batch.
  rope,
  // (table [rows, width], ids i32 [count]) -> [count, width]. The table is `weights` or any float
  // tensor. An id outside it yields a row of NaN.
  gather,
  // (x [..., width], `weights` [rows, width]) -> [..., rows]. With float weights x is f32 or of
  // their type. With quantized ones it is q8_activation, and each group's integer dot is exact.
  linear,
  // (x [tokens, width] or [tokens, 1 or count, width], `weights` [experts, rows, width], ids i32
  // [tokens, count]) -> [tokens, count, rows]. Row [t, c] is the `linear` of x[t, c], or of the
  // only
  // row of token t, with expert ids[t, c]. Ids may repeat. One outside the experts yields NaN.
  indexed_linear,
  // (cache [pages, heads, page_size, head_dim], rows f32 [tokens, heads, head_dim], slots i32
  // [tokens]). Stores row t at position slots[t] % page_size of page slots[t] / page_size, and
  // yields the cache's next version, in the same memory. A slot outside the cache is skipped, and
  // of two equal slots the later one is stored. `cache` is a `state` or a `cache_write` with no
  // other reader. A q8_0 block's scale is its largest magnitude divided by 127, rounded to f16, and
  // each value is the nearest multiple of that scale within -127..127; a block that is not finite
  // gets a NaN scale.
  cache_write,
  // (queries f32 [tokens, heads, head_dim], keys, values, tables i32 [sequences, entries], ranges
  // i32 [tokens, 3], optionally sinks f32 [heads]) -> [tokens, heads, head_dim]. Keys and values
  // are caches of one type and
  // shape, and query head h uses KV head h / (heads / KV heads). A token's range is (sequence,
  // first, end): it attends to positions first <= p < end, which are in page tables[sequence, p /
  // page_size], with weights softmax(`scale` * query . key). This expresses causal, sliding-window
  // and bidirectional attention. A range with end <= first yields zeros, and any other range that
  // is outside the tables or the cache yields NaN. Cache contents outside the range have no effect.
  // If `softcap` is not 0, each score s becomes softcap * tanh(s / softcap) before the softmax.
  // sinks[h] is one more score of head h, neither scaled nor capped, whose value is a row of zeros.
  attention,
};
inline constexpr Op kLastOp = Op::attention;
inline constexpr size_t kMaxArity = 8;

// Returns whether the second input of `op` is a `weights` node that multiplies the first.
constexpr bool is_linear(Op op) { return op == Op::linear || op == Op::indexed_linear; }

// Error bounds of library functions, in f32 ULPs. A result of exp below the smallest normal number
// may be 0, as may one of sigmoid. Within a GELU or a `softcap`, the unit for tanh and erf is the
// ULP of 1, not of the result. `div` and `sqrt` are correctly rounded.
inline constexpr double kExpUlps = 4;
inline constexpr double kLogUlps = 4;
inline constexpr double kRsqrtUlps = 2;
inline constexpr double kTanhUlps = 4;
inline constexpr double kErfUlps = 4;

// How an f32 `dot` may round its inputs. tf32 and tf32x3 only permit rounding: a device without
// tensor cores computes in IEEE, and reports that in KernelInfo.
enum class Precision : uint8_t { ieee, tf32, tf32x3 };

enum class RopePairing : uint8_t {
  adjacent,  // (2i, 2i + 1)
  halves,    // (i, i + pairs)
};
inline constexpr RopePairing kLastRopePairing = RopePairing::halves;

// Each op reads only the attributes that its description names. Each member has a row in
// attribute_schema.h.
struct Attributes {
  ElementType type = ElementType::f32;
  Extents shape;
  Extents axes;
  Extents start;
  Extents stop;
  float epsilon = 0;
  float scale = 1;
  RopePairing pairing = RopePairing::adjacent;
  int64_t axis = 0;
  int64_t k = 0;
  float softcap = 0;  // From 2^-20 to 2^20, or 0 for none.

  bool operator==(const Attributes&) const = default;
};

enum class OpKind : uint8_t {
  leaf,
  view,
  elementwise,  // Any strides. The output may alias an input that has the same layout.
  strided,      // Any strides.
  contiguous,
};

struct OpDefinition {
  std::string_view name;
  size_t arity;  // The least number of inputs.
  OpKind kind;
  std::string_view attributes;  // The names of the attributes that the op reads, space-separated.
  // The shape rule. Takes a valid number of valid types; throws `invalid_graph` with the cause.
  TensorType (*infer_type)(std::span<const TensorType> inputs, const Attributes& attributes);
  size_t optional_input_count = 0;  // How many more inputs than `arity` the op may take.
};

OpDefinition get_definition(Op op);

// Returns whether `name` is among the attributes of the definition of `op`.
bool reads_attribute(Op op, std::string_view name);

// Returns whether `op` takes `input_count` inputs.
bool accepts_input_count(Op op, size_t input_count);
// Throws `invalid_graph` unless `op` takes `input_count` inputs.
void check_arity(Op op, size_t input_count);

// Returns the validated type of the result of `op`, or throws `invalid_graph` with the cause.
TensorType infer_result_type(Op op, std::span<const TensorType> inputs,
                             const Attributes& attributes);

// Returns the index from 0 of `axis`, which may be negative, in a tensor of rank `rank`. Throws
// `invalid_graph` if there is no such axis.
size_t resolve_axis(int64_t axis, size_t rank);

// Returns the position of the optional `sinks` input of `op`, or kMaxArity if it has none.
constexpr size_t get_sinks_position(Op op) {
  if (op == Op::attention) return 5;
  return op == Op::dense_attention ? 4 : kMaxArity;
}

std::string_view get_name(Op op);
std::string_view get_name(Precision precision);
std::string_view get_name(RopePairing pairing);
std::optional<Op> parse_op(std::string_view name);
std::optional<Precision> parse_precision(std::string_view name);

}  // namespace temper
