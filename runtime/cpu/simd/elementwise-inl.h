// The elementwise ops on f32. Like all of Highway's "-inl.h" files, it is included once per target.
#if defined(TEMPER_CPU_ELEMENTWISE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TEMPER_CPU_ELEMENTWISE_INL_H
#undef TEMPER_CPU_ELEMENTWISE_INL_H
#else
#define TEMPER_CPU_ELEMENTWISE_INL_H
#endif

#include <limits>
#include <numbers>

#include "runtime/cpu/simd/routines.h"
#include "runtime/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Subtract {
  HWY_INLINE Floats operator()(Floats left, Floats right) const { return hn::Sub(left, right); }
};
struct Divide {
  HWY_INLINE Floats operator()(Floats left, Floats right) const { return hn::Div(left, right); }
};
struct Less {
  HWY_INLINE Floats operator()(Floats left, Floats right) const {
    return hn::IfThenElseZero(hn::Lt(left, right), splat(1.0F));
  }
};

// The processors' own instructions disagree on NaN. A comparison with one is false.
struct MaximumOrNan {
  HWY_INLINE Floats operator()(Floats left, Floats right) const {
    return hn::IfThenElse(hn::Or(hn::Gt(left, right), hn::IsNaN(left)), left, right);
  }
};
struct MinimumOrNan {
  HWY_INLINE Floats operator()(Floats left, Floats right) const {
    return hn::IfThenElse(hn::Or(hn::Lt(left, right), hn::IsNaN(left)), left, right);
  }
};
struct Relu {
  HWY_INLINE Floats operator()(Floats x) const {
    return hn::IfThenZeroElse(hn::Lt(x, hn::Zero(kF32)), x);
  }
};

struct SquareRoot {
  HWY_INLINE Floats operator()(Floats x) const { return hn::Sqrt(x); }
};
struct ReciprocalSquareRoot {
  HWY_INLINE Floats operator()(Floats x) const { return hn::Div(splat(1.0F), hn::Sqrt(x)); }
};

// Returns exp(x) + addend. Near overflow the exponent is lowered by 1, exactly, and the power
// raised by e.
HWY_INLINE Floats add_to_exp(Floats x, Floats addend) {
  const auto is_high = hn::Gt(x, splat(88.0F));
  const Floats lowered = hn::Min(hn::Sub(x, splat(1.0F)), splat(88.0F));
  const Floats power = exp_below_overflow(hn::IfThenElse(is_high, lowered, x));
  const Floats factor = hn::IfThenElse(is_high, splat(std::numbers::e_v<float>), splat(1.0F));
  return hn::MulAdd(power, factor, addend);
}

struct Exp {
  HWY_INLINE Floats operator()(Floats x) const { return add_to_exp(x, hn::Zero(kF32)); }
};

// x = 2^n (1 + f), with 1 + f within a factor of sqrt(2) of 1. For s = f / (2 + f), log(1 + f) is
// 2 atanh(s), whose series starts with 2s = f - s f. So its leading term f is exact.
struct Log {
  HWY_INLINE Floats operator()(Floats x) const {
    static constexpr float kSeries[] = {2 / 9.0F, 2 / 7.0F, 2 / 5.0F, 2 / 3.0F};
    const auto is_subnormal = hn::Lt(x, splat(0x1p-126F));
    const Integers bits =
        hn::BitCast(kI32, hn::Abs(hn::IfThenElse(is_subnormal, hn::Mul(x, splat(0x1p24F)), x)));
    const Integers lowest = hn::BitCast(kI32, splat(std::numbers::sqrt2_v<float> / 2));
    const Integers offset = hn::Sub(bits, lowest);
    const Floats n = hn::Sub(hn::ConvertTo(kF32, hn::ShiftRight<23>(offset)),
                             hn::IfThenElseZero(is_subnormal, splat(24.0F)));
    const Integers significand = hn::Add(lowest, hn::And(offset, hn::Set(kI32, 0x7fffff)));
    const Floats f = hn::Sub(hn::BitCast(kF32, significand), splat(1.0F));
    const Floats s = hn::Div(f, hn::Add(f, splat(2.0F)));
    const Floats square = hn::Mul(s, s);
    const Floats correction = hn::NegMulAdd(square, evaluate_polynomial(square, kSeries), f);
    const Floats small_terms = hn::MulAdd(n, splat(kLn2Low), hn::NegMulAdd(s, correction, f));
    const Floats finite = hn::MulAdd(n, splat(kLn2High), small_terms);
    const Floats zero = hn::Zero(kF32);
    const Floats not_positive = hn::IfThenElse(hn::Eq(x, zero), splat(-kInfinity), hn::NaN(kF32));
    return hn::IfThenElse(hn::Gt(x, zero), hn::IfThenElse(hn::IsInf(x), x, finite), not_positive);
  }
};

struct Tanh {
  HWY_INLINE Floats operator()(Floats x) const { return compute_tanh(x); }
};

// x / (1 + exp(-y))
HWY_INLINE Floats multiply_by_sigmoid(Floats x, Floats y) {
  return hn::Div(x, add_to_exp(hn::Neg(y), splat(1.0F)));
}

struct Sigmoid {
  HWY_INLINE Floats operator()(Floats x) const { return multiply_by_sigmoid(splat(1.0F), x); }
};

struct Silu {
  HWY_INLINE Floats operator()(Floats x) const { return multiply_by_sigmoid(x, x); }
};

// (1 + tanh(u)) / 2 is the sigmoid of 2u.
struct GeluTanh {
  HWY_INLINE Floats operator()(Floats x) const {
    constexpr float kCoefficients[] = {0.0713548163F, 1.59576912F};
    return multiply_by_sigmoid(x, hn::Mul(x, evaluate_polynomial(hn::Mul(x, x), kCoefficients)));
  }
};

// The polynomial is a minimax fit of log(erfc(|x| / sqrt(2))) / |x|, weighted so that erfc is
// within 3e-8 up to 5.7. Beyond that erfc is smaller still, and the polynomial keeps falling.
struct GeluErf {
  HWY_INLINE Floats operator()(Floats x) const {
    // NOLINTBEGIN(modernize-use-std-numbers): a fitted term happens to lie near 1 / pi.
    constexpr float kCoefficients[] = {-1.96500309e-06F, 2.72944362e-05F, -0.000129049848F,
                                       -9.49180976e-05F, 0.00489599118F,  -0.0363875777F,
                                       -0.318298876F,    -0.797885299F};
    // NOLINTEND(modernize-use-std-numbers)
    const Floats magnitude = hn::Abs(x);
    const Floats tail =
        exp_below_overflow(hn::Mul(magnitude, evaluate_polynomial(magnitude, kCoefficients)));
    const Floats one_plus_erf =
        hn::IfThenElse(hn::Lt(x, splat(0.0F)), tail, hn::Sub(splat(2.0F), tail));
    return hn::Mul(hn::Mul(x, splat(0.5F)), one_plus_erf);
  }
};

template <class Function>
void apply_unary(const float* from, int64_t count, float* to) {
  transform(count, to, Function{}, from);
}

template <class Function>
void apply_binary(const float* left, const float* right, int64_t count, float* to) {
  transform(count, to, Function{}, left, right);
}

inline VectorRoutines::ElementwiseLoop get_elementwise_loop(Op op) {
  switch (op) {
    case Op::add: return {.binary = apply_binary<Plus>};
    case Op::sub: return {.binary = apply_binary<Subtract>};
    case Op::mul: return {.binary = apply_binary<Multiply>};
    case Op::maximum: return {.binary = apply_binary<MaximumOrNan>};
    case Op::minimum: return {.binary = apply_binary<MinimumOrNan>};
    case Op::less: return {.binary = apply_binary<Less>};
    case Op::div: return {.binary = apply_binary<Divide>};
    case Op::relu: return {apply_unary<Relu>};
    case Op::exp: return {apply_unary<Exp>};
    case Op::log: return {apply_unary<Log>};
    case Op::sqrt: return {apply_unary<SquareRoot>};
    case Op::rsqrt: return {apply_unary<ReciprocalSquareRoot>};
    case Op::tanh: return {apply_unary<Tanh>};
    case Op::sigmoid: return {apply_unary<Sigmoid>};
    case Op::silu: return {apply_unary<Silu>};
    case Op::gelu_tanh: return {apply_unary<GeluTanh>};
    case Op::gelu_erf: return {apply_unary<GeluErf>};
    case Op::input... Op::cast:
    case Op::where:
    case Op::softmax... kLastOp: break;
  }
  return {};
}

}  // namespace temper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
