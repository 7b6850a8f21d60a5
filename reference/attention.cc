// rope, softmax, and both attentions as a softmax of scores that have error bounds themselves.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "reference/blocks.h"
#include "reference/expectation.h"
#include "reference/operand_rounding.h"
#include "reference/rounding.h"
#include "reference/views.h"

namespace temper::reference {
namespace {

// A product of two inputs, and its maximum distance from the product of the target's inputs.
struct Term {
  double value;
  double radius;

  bool is_zero() const { return value == 0 && radius == 0; }
};

double get_magnitude(double value) { return std::isfinite(value) ? std::abs(value) : 0; }

Term multiply_terms(Term left, Term right) {
  return {left.value * right.value, left.radius * (get_magnitude(right.value) + right.radius) +
                                        get_magnitude(left.value) * right.radius};
}

// Sets entry `index` of `expected` to first + second.
void expect_sum_of_two(Term first, Term second, Index index, Expectation& expected) {
  const double sum = first.value + second.value;
  const double radius = first.radius + second.radius;
  expected.value(index) = sum;
  expected.bound(index) = radius;
  if (first.is_zero() || second.is_zero()) return;
  const double total = get_magnitude(first.value) + get_magnitude(second.value) + radius;
  expected.bound(index) += get_rounding_error(2) * total + 2 * kUnderflowError;
  expected.may_overflow(index) = total + expected.bound(index) > kMaxFloat && !std::isnan(sum);
}

// Returns, per score, the maximum number of rescalings in an online softmax, which rescales its
// partial sums whenever the running maximum rises: one for each score that may be larger.
Array count_rescalings(const Array& scores, double score_error) {
  std::vector<double> sorted(scores.data(), scores.data() + scores.size());
  std::ranges::sort(sorted);
  return scores.unaryExpr([&](double score) {
    return static_cast<double>(sorted.end() -
                               std::ranges::upper_bound(sorted, score - 2 * score_error));
  });
}

// Returns the softmax of one row of `scores`, each known to within its entry in `errors`. The
// bounds include `later_roundings` further roundings of each weight.
Expectation expect_softmax_row(const Array& scores, const Array& errors, double later_roundings) {
  const Array shifted = scores - scores.maxCoeff();
  if (shifted.hasNaN()) return Expectation(Array::Constant(1, scores.cols(), kNan));
  const Array terms = compute_exp(shifted);
  const double sum = terms.sum();

  // The upper bound of each term. The subtractions of successive maxima have one sign, so their
  // total error is that of one subtraction. A rescaling is an exp and a product.
  const double max_error = errors.maxCoeff();
  const Array roundings =
      kExpRoundingCount + count_rescalings(scores, max_error) * (kExpRoundingCount + 1);
  const Array max_terms =
      (compute_exp(shifted * (1 - kUnitRoundoff) + errors + 2 * max_error * kUnitRoundoff) +
       kMinNormal * std::exp(max_error)) *
      (1 + roundings.unaryExpr(&get_rounding_error));
  // No term's downward error exceeds its upward error.
  const double min_sum = sum - (max_terms.sum() - sum);

  const Array weights = terms / sum;
  if (!(min_sum > 0)) return {weights, Array::Constant(1, scores.cols(), kInfinity)};
  // The sum, its reciprocal and a product.
  const double growth =
      1 + get_rounding_error(static_cast<double>(scores.cols()) + 1 + later_roundings);
  return {weights, max_terms * (growth / min_sum) - weights + kUnderflowError};
}

// What one query's scores get after their `softcap`.
struct ScoreTerms {
  Array mask;  // Empty for none.
  Array mask_radius;
  std::optional<Term> sink;
};

std::optional<Term> find_sink(const Operation& operation, int64_t head) {
  const size_t input = get_sinks_position(operation.op);
  if (input >= operation.inputs.size()) return std::nullopt;
  return Term{to_array(operation.inputs[input], head, 1, 1)(0),
              get_radius(operation, input, head, 1, 1)(0)};
}

// Replaces `scores`, which are known to within `errors`, by softcap * tanh(scores / softcap).
void apply_softcap(double softcap, Array& scores, Array& errors) {
  const auto cap = [&](double score) { return softcap * std::tanh(score / softcap); };
  for (Index index = 0; index < scores.size(); ++index) {
    const double capped = cap(scores(index));
    // The slope is largest toward 0.
    const double shift = std::abs(capped) - cap(std::abs(scores(index)) - errors(index));
    // Roundings: two of the quotient, which tanh does not amplify, the product and a change of
    // base.
    errors(index) = shift + get_rounding_error(5) * (std::abs(capped) + shift) +
                    softcap * kTanhUlps * 0x1p-23 * (1 + get_rounding_error(3));
    scores(index) = capped;
  }
}

// Adds the mask and appends the sink of `terms` to `scores`, which are known to within `errors`.
void add_score_terms(const ScoreTerms& terms, Array& scores, Array& errors) {
  // Roundings: the sum, and a change of base for exp2.
  constexpr double kRelative = get_rounding_error(3);
  if (terms.mask.size() > 0) {
    errors += terms.mask_radius;
    errors += (terms.mask != 0 || terms.mask_radius != 0).cast<double>() * kRelative *
              (get_finite_magnitude(scores) + get_finite_magnitude(terms.mask) + errors);
    scores += terms.mask;
  }
  if (terms.sink) {
    const Index position = scores.size();
    scores.conservativeResize(1, position + 1);
    errors.conservativeResize(1, position + 1);
    scores(position) = terms.sink->value;
    errors(position) =
        terms.sink->radius * (1 + kRelative) + kRelative * get_magnitude(terms.sink->value);
  }
  if (terms.mask.size() == 0 && !terms.sink) return;
  // A score this far below another has a weight that underflows, however large its own error is. A
  // finite mask such as -1e30 would otherwise make every bound vacuous.
  constexpr double kUnderflowGap = 200;
  if ((scores + errors).hasNaN()) return;
  const Mask has_no_weight = scores + errors < (scores - errors).maxCoeff() - kUnderflowGap;
  scores = has_no_weight.select(-kInfinity, scores);
  errors = has_no_weight.select(0, errors);
}

// The keys and values that one token attends to in one KV head.
class AttentionHead {
 public:
  AttentionHead(const Operation& operation, std::span<const int64_t> rows)
      : scale_(operation.attributes.scale),
        softcap_(operation.attributes.softcap),
        is_dense_(operation.op == Op::dense_attention),
        is_quantized_(!is_scalar(operation.inputs[1].type.element)),
        keys_(decode_rows(operation.inputs[1], rows)),
        key_magnitudes_(get_finite_magnitude(keys_)),
        values_(decode_rows(operation.inputs[2], rows).transpose()),
        value_magnitudes_(get_finite_magnitude(values_)),
        has_uncertain_input_(operation.has_uncertain_input()) {
    if (has_uncertain_input_) {
      key_radius_ = get_radius_rows(operation, 1, rows);
      value_radius_ = get_radius_rows(operation, 2, rows).transpose();
      key_magnitudes_ += key_radius_;
      value_magnitudes_ += value_radius_;
    }
    if (operation.kernel.operand_rounding == OperandRounding::scaled_f16) {
      f16_attention_.emplace(round_to_f16(key_magnitudes_, key_radius_),
                             round_to_f16(value_magnitudes_, value_radius_));
    }
  }

  // Sets row `row` of `expected` to the attention of `query` over these keys and values.
  void attend(const Array& query, const Array& query_radius, const ScoreTerms& terms, Index row,
              Expectation& expected) const {
    const auto head_dim = static_cast<double>(keys_.cols());
    const auto position_count = static_cast<double>(keys_.rows());
    // A q8_0 block's scale may be applied before or after its codes, which are at most this.
    const double max_code = is_quantized_ ? kQ8MaxCode + 1 : 1;
    const double max_scale = std::max(std::abs(scale_), 1.0);

    // Roundings in addition to the dot product: `scale`, a block's scale, and a change of base for
    // exp2.
    const double relative = get_rounding_error(head_dim + 4);
    const Array query_magnitude = get_finite_magnitude(query) + query_radius;
    const Array totals = multiply_transposed(query_magnitude, key_magnitudes_);
    const Array underflow =
        (key_magnitudes_.rowwise().sum().transpose() + 2 * head_dim * max_scale * max_code) *
        kUnderflowError;
    Array scores = multiply_transposed(query, keys_) * scale_;
    Array errors = totals * (relative * std::abs(scale_)) + underflow * (1 + relative);
    if (has_uncertain_input_) {
      errors += (multiply_transposed(query_radius, key_magnitudes_) +
                 multiply_transposed(query_magnitude, key_radius_)) *
                std::abs(scale_);
    }
    if (f16_attention_) {
      errors += f16_attention_->get_score_errors(query_magnitude, query_radius, scale_);
    }
    bool has_unknown_score = has_uncertain_input_ && !(scores + errors).allFinite();
    if (softcap_ != 0) apply_softcap(softcap_, scores, errors);
    add_score_terms(terms, scores, errors);
    has_unknown_score |= has_uncertain_input_ && errors.hasNaN();
    has_unknown_score |= is_dense_ && has_unspecified_dense_result(query, terms, scores, errors);
    const bool has_no_key = is_dense_ && (scores.leftCols(keys_.rows()) == -kInfinity).all();
    // A sink may rescale the sums and their total once more, after all keys.
    const double sink_roundings = terms.sink ? 2 : 0;
    Expectation weights =
        has_no_key ? Expectation(Array::Zero(1, keys_.rows()))
                   : expect_softmax_row(scores, errors, position_count + 1 + sink_roundings);
    weights.value.conservativeResize(1, keys_.rows());
    weights.bound.conservativeResize(1, keys_.rows());
    expected.value.row(row) = multiply_transposed(weights.value, values_);

    // A score that overflows to -inf, or whose class depends on when a scale is applied, gives an
    // arbitrary finite result.
    const double max_magnitude =
        std::max(totals.maxCoeff(), query_magnitude.sum() * max_code) * max_scale;
    if (max_magnitude * (1 + relative) > kMaxFloat || has_order_dependent_infinity(query) ||
        has_unknown_score) {
      expected.bound.row(row) = kInfinity;
      expected.may_overflow.row(row) = true;
      return;
    }
    if (weights.bound.allFinite()) {
      expected.bound.row(row) = multiply_transposed(weights.bound, value_magnitudes_) +
                                (2 * position_count + 1) * max_code * kUnderflowError;
      if (f16_attention_) {
        expected.bound.row(row) += f16_attention_->get_output_errors(weights.value + weights.bound);
      }
    } else {
      expected.bound.row(row) = kInfinity;
    }
    // Until the largest score is reached, any value may have a weight of 1.
    Array value_totals = values_.abs().rowwise().sum().transpose();
    if (has_uncertain_input_) {
      expected.bound.row(row) += multiply_transposed(weights.value, value_radius_);
      value_totals += value_radius_.rowwise().sum().transpose();
    }
    expected.may_overflow.row(row) =
        value_totals * (1 + get_rounding_error(2 * position_count)) > kMaxFloat;
  }

 private:
  // A kernel may skip masked keys or multiply by their weights of 0, and a finite mask may overflow
  // its score.
  bool has_unspecified_dense_result(const Array& query, const ScoreTerms& terms,
                                    const Array& scores, const Array& errors) const {
    if ((get_finite_magnitude(scores) + errors > kMaxFloat / 2).any()) return true;
    if (!(terms.mask == -kInfinity).any() && !(scores.leftCols(keys_.rows()) == -kInfinity).all())
      return false;
    return !query.allFinite() || !keys_.allFinite() || !values_.allFinite() ||
           (terms.sink && !std::isfinite(terms.sink->value));
  }

  // Whether a score may be infinite or NaN depending on the order of the multiplications.
  bool has_order_dependent_infinity(const Array& query) const {
    if (is_quantized_) return keys_.isInf().any() || query.isInf().any();
    return keys_.isInf().any() && (query != 0 && (query * scale_).abs() < kMinSubnormal).any();
  }

  double scale_;
  double softcap_;
  bool is_dense_;
  bool is_quantized_;
  Array keys_;  // [positions, width]
  Array key_magnitudes_;
  Array values_;  // [width, positions]
  Array value_magnitudes_;
  bool has_uncertain_input_;
  // Empty unless an input is uncertain. The magnitudes include them.
  Array key_radius_;
  Array value_radius_;
  std::optional<F16Attention> f16_attention_;  // Set if the kernel rounds its operands.
};

// The optional mask of a dense_attention, by query.
class DenseMask {
 public:
  DenseMask(const Operation& operation, int64_t key_count)
      : operation_(operation), key_count_(key_count) {
    if (operation.inputs.size() <= kInput) return;
    const Extents& mask = operation.inputs[kInput].type.shape;
    const Extents& queries = operation.inputs[0].type.shape;
    rows_ = get_broadcast_sources(mask.first(std::max<size_t>(mask.size(), 1) - 1),
                                  queries.first(queries.size() - 1));
  }

  ScoreTerms get_terms(Index query) const {
    if (rows_.empty()) return {};
    const TensorRef& mask = operation_.inputs[kInput];
    const std::span row(&rows_[query], 1);
    const Index repeat_count = key_count_ / get_column_count(mask.type);
    ScoreTerms terms{decode_rows(mask, row).replicate(1, repeat_count),
                     get_radius_rows(operation_, kInput, row).replicate(1, repeat_count)};
    if (mask.type.element == ElementType::boolean) {
      terms.mask = terms.mask.unaryExpr([](double value) { return value != 0 ? 0 : -kInfinity; });
    }
    return terms;
  }

 private:
  static constexpr size_t kInput = 3;

  const Operation& operation_;
  int64_t key_count_;
  std::vector<int64_t> rows_;  // The row of the mask for each query.
};

// Returns the cache rows of head 0 for the non-empty range [first, end), or nullopt if it is out of
// range.
std::optional<std::vector<int64_t>> find_cache_rows(const Extents& cache, const Array& tables,
                                                    int64_t sequence, int64_t first, int64_t end) {
  const int64_t page_size = cache[2];
  if (sequence < 0 || sequence >= tables.rows() || first < 0 || page_size == 0 ||
      (end - 1) / page_size >= tables.cols()) {
    return std::nullopt;
  }
  std::vector<int64_t> rows;
  for (int64_t position = first; position < end; ++position) {
    const auto page = static_cast<int64_t>(tables(sequence, position / page_size));
    if (page < 0 || page >= cache[0]) return std::nullopt;
    rows.push_back(page * cache[1] * page_size + position % page_size);
  }
  return rows;
}

}  // namespace

Expectation expect_rope(const Operation& operation) {
  const Array x = to_array(operation.inputs[0]);
  const Array cos_sin = to_array(operation.inputs[1]);
  const int64_t head_count = operation.inputs[0].type.shape[1];
  const int64_t pair_count = operation.inputs[1].type.shape[1];
  const bool is_adjacent = operation.attributes.pairing == RopePairing::adjacent;
  const Array x_radius = get_radius(operation, 0);
  const Array cos_sin_radius = get_radius(operation, 1);
  Expectation expected(x, x_radius);
  for (Index row = 0; row < x.rows(); ++row) {
    for (Index pair = 0; pair < pair_count; ++pair) {
      const Index a = row * x.cols() + (is_adjacent ? 2 * pair : pair);
      const Index b = a + (is_adjacent ? 1 : pair_count);
      const Index angle = row / head_count * pair_count + pair;
      const Term cosine{cos_sin(angle, 0), cos_sin_radius(angle, 0)};
      const Term sine{cos_sin(angle, 1), cos_sin_radius(angle, 1)};
      const Term first{x(a), x_radius(a)};
      const Term second{x(b), x_radius(b)};
      expect_sum_of_two(multiply_terms(first, cosine), multiply_terms({-x(b), x_radius(b)}, sine),
                        a, expected);
      expect_sum_of_two(multiply_terms(first, sine), multiply_terms(second, cosine), b, expected);
    }
  }
  allow_any_non_finite(operation, expected);
  return expected;
}

Expectation expect_softmax(const Operation& operation) {
  const Array x = to_array(operation.inputs[0]);
  const Array radius = get_radius(operation, 0);
  Expectation expected(Array(x.rows(), x.cols()));
  for (Index row = 0; row < x.rows(); ++row) {
    const Expectation weights = expect_softmax_row(x.row(row), radius.row(row), 0);
    expected.value.row(row) = weights.value;
    expected.bound.row(row) = weights.bound;
    if (radius.row(row).hasNaN()) expected.bound.row(row) = kNan;
  }
  return expected;
}

Expectation expect_attention(const Operation& operation) {
  const Array queries = to_array(operation.inputs[0]);
  const Array query_radius = get_radius(operation, 0);
  const Array tables = to_array(operation.inputs[3]);
  const Array ranges = to_array(operation.inputs[4]);
  const Extents& cache = operation.inputs[1].type.shape;
  const int64_t head_count = operation.inputs[0].type.shape[1];
  const int64_t group_size = head_count / cache[1];

  Expectation expected(Array::Zero(queries.rows(), queries.cols()));
  for_each_chunk(operation.pool, ranges.rows(), 1, [&](Index token, Index /*count*/) {
    const auto range = [&](Index column) { return static_cast<int64_t>(ranges(token, column)); };
    if (range(2) <= range(1)) return;
    auto rows = find_cache_rows(cache, tables, range(0), range(1), range(2));
    if (!rows) {
      expected.value.middleRows(token * head_count, head_count) = kNan;
      return;
    }
    for (Index first = token * head_count; first < (token + 1) * head_count; first += group_size) {
      const AttentionHead attention_head(operation, *rows);
      for (Index row = first; row < first + group_size; ++row) {
        attention_head.attend(queries.row(row), query_radius.row(row),
                              {.sink = find_sink(operation, row % head_count)}, row, expected);
      }
      for (int64_t& row : *rows) row += cache[2];
    }
  });
  return expected;
}

TensorType get_dense_attention_type(const Operation& operation) {
  TensorType type = operation.inputs[0].type;
  type.shape.back() = operation.inputs[2].type.shape.back();
  return type;
}

Expectation expect_dense_attention(const Operation& operation) {
  const Extents& query_shape = operation.inputs[0].type.shape;
  const Extents& key_shape = operation.inputs[1].type.shape;
  const size_t rank = query_shape.size();
  const int64_t query_count = query_shape[rank - 2];
  const int64_t key_count = key_shape[rank - 2];
  const int64_t head_count = rank > 2 ? query_shape[rank - 3] : 1;
  const int64_t kv_head_count = rank > 2 ? key_shape[rank - 3] : 1;
  const Array queries = to_array(operation.inputs[0]);
  const Array query_radius = get_radius(operation, 0);
  Expectation expected(Array::Zero(queries.rows(), operation.inputs[2].type.shape.back()));
  if (key_count == 0) return expected;

  const size_t batch_rank = std::max<size_t>(rank, 3) - 3;
  const std::vector<int64_t> key_batches =
      get_broadcast_sources(key_shape.first(batch_rank), query_shape.first(batch_rank));
  const DenseMask mask(operation, key_count);
  for_each_chunk(operation.pool, queries.rows() / query_count, 1, [&](Index matrix, Index) {
    const int64_t head = matrix % head_count;
    const int64_t kv_head = head / (head_count / kv_head_count);
    std::vector<int64_t> rows(key_count);
    std::iota(rows.begin(), rows.end(),
              (key_batches[matrix / head_count] * kv_head_count + kv_head) * key_count);
    const AttentionHead attention_head(operation, rows);
    for (Index row = matrix * query_count; row < (matrix + 1) * query_count; ++row) {
      ScoreTerms terms = mask.get_terms(row);
      terms.sink = find_sink(operation, head);
      attention_head.attend(queries.row(row), query_radius.row(row), terms, row, expected);
    }
  });
  return expected;
}

}  // namespace temper::reference
