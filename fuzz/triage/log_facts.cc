#include "fuzz/triage/log_facts.h"

#include <fmt/format.h>

#include <algorithm>
#include <span>

#include "fuzz/triage/regex.h"
#include "runtime/base/letter_case.h"

namespace temper::fuzz {
namespace {

// How far from the error, in bytes without whitespace, a stack trace is searched.
constexpr size_t kContextRadius = 3000;
constexpr size_t kMaxShapeCount = 4;

// These patterns are for LogText::compact.
constexpr std::string_view kAnyError =
    R"(GGML_ASSERT | Assertion | [a-z]Error: | Exception: | panic:
  | Segmentationfault | SIG(?:SEGV|ABRT|BUS|ILL) | (?i: error: | fatal ))";

struct Library {
  std::string_view name;
  std::string_view pattern;
};
constexpr Library kLibraries[] = {
    {"ggml", "(?i) ggml | llama[._-]cpp | ollama | llama_[a-z]+_ | currentdevice: | llamarunner"},
    {"triton", "(?i) triton | mlir:: | Hardwarelimit | PassManager"},
    {"onnxruntime", "(?i) onnxruntime"},
    {"torch", "(?i) torch | vllm | aten/ | RuntimeError:(?:CUDA|HIP) | Triedtoallocate"},
};

// These patterns are for LogText::lines. The first that matches for the library applies.
struct VersionFormat {
  std::string_view library;
  std::string_view program;
  std::string_view pattern;
};
constexpr VersionFormat kVersionFormats[] = {
    {"ggml", "llama.cpp",
     R"(\b (?: build (?:_info)? | version ) \x20* [:=] \x20* b? (\d{3,5}) [\x20-]+ \(? [\da-f]{7})"},
    {"ggml", "llama.cpp", R"((?| \( build \x20 (\d{4,5}) , | llama\.cpp [\x20-] b (\d{4,5}) \b ))"},
    {"ggml", "Ollama",
     R"((?i) (?: ollama \x20 (?:version (?:\x20is)?)? | \(version ) [:\s]{0,8} v? (\d+\.\d+\.\d+))"},
    {"ggml", "llama-cpp-python", R"(llama.cpp.python [\s=:-]{1,40} (\d+\.\d+\.\d+))"},
    {"triton", "Triton", R"((?i) triton (?:\x20version)? [\s=:-]{1,40} v? (\d+\.\d+\.\d+))"},
    {"torch", "PyTorch", R"((?i) torch (?:\x20version)? [\s=:-]{1,40} v? (\d+\.\d+(?:\.\d+)?))"},
    {"onnxruntime", "ONNX Runtime",
     R"((?i) onnx \x20? runtime (?:.gpu)? (?:\x20version)? [\s=:-]{1,40} v? (\d+\.\d+\.\d+))"},
};

struct OpName {
  Op op;
  std::string_view pattern;  // For either letter case.
};
// Of two rows that match at one position, the earlier applies.
constexpr OpName kOpNames[] = {
    {Op::indexed_linear, "mul_mat_id | mmid | fused_moe | grouped_(?:ge)?mm"},
    {Op::attention,
     R"(flash_?att(?:entio)?n(?!=) | fattn | dot_product_attention | _att(?:entio)?n_[fk] | (?:paged|flex)_attention)"},
    {Op::linear, R"(mul_mat | mmv?[qf]\. | F\.linear)"},
    {Op::dot, R"(gemm | gemv | matmul | bmm | addmm | t[lt]\.dot | DotOp)"},
    {Op::gather, R"(get_?rows | index_?select | embedding\( | gather)"},
    {Op::cache_write, "set[_-]rows | reshape_and_cache"},
    {Op::softmax, "soft_?max"},
    {Op::rms_norm, "rms_?norm(?!_eps)"},
    {Op::layer_norm, "layer_?norm(?!_(?:rms_)?eps)"},
    {Op::rope, R"(rope(?:failed|\.cu) | (?:op|forward)_rope | rotary_emb)"},
    {Op::top_k, R"(argsort | top-k\.cu | topk)"},
    {Op::cast, R"(cuda_cpy | (?<!mem)cpy(?:failed|\.cu))"},
    {Op::add, "ADDfailed | bin_?bcast"},
    {Op::mul, "(?:MUL|SCALE)failed"},
};

struct TypeName {
  ElementType type;
  std::string_view pattern;
};
constexpr TypeName kFloatTypeNames[] = {
    {ElementType::bf16, "(?i) bf16 | bfloat16 | R_16BF"},
    {ElementType::f16, "(?<![bB]) (?i: fp?16 | float16 ) | R_16F | Half | Hgemm"},
    {ElementType::f32, "(?i) fp?32 | float32 | R_32F | Sgemm"},
};

// The part of a log around its error.
class ErrorContext {
 public:
  ErrorContext(std::string_view log, size_t position)
      : error_position_(std::min(position, kContextRadius)),
        text_(log.substr(position - error_position_, error_position_ + kContextRadius)) {}

  // Returns the matches of `pattern`, the nearest to the error first.
  std::vector<RegexMatch> find_matches(std::string_view pattern) const {
    std::vector<RegexMatch> matches = Regex(pattern).find_all(text_, text_.size());
    std::ranges::stable_sort(matches, {},
                             [&](const RegexMatch& match) { return get_distance(match); });
    return matches;
  }

  // Returns the rows of `table` whose pattern matches, the nearest to the error first.
  template <class Row>
  std::vector<Row> find_rows(std::span<const Row> table, std::string_view options = "") const {
    std::vector<std::pair<size_t, size_t>> distances;  // With the index of the row.
    for (size_t index = 0; index < table.size(); ++index) {
      const auto matches = find_matches(fmt::format("{}{}", options, table[index].pattern));
      if (!matches.empty()) distances.emplace_back(get_distance(matches.front()), index);
    }
    std::ranges::sort(distances);
    std::vector<Row> rows;
    rows.reserve(distances.size());
    for (const auto& [distance, index] : distances) rows.push_back(table[index]);
    return rows;
  }

 private:
  size_t get_distance(const RegexMatch& match) const {
    return std::max(match.position, error_position_) - std::min(match.position, error_position_);
  }

  size_t error_position_;
  std::string_view text_;
};

std::string find_library(const LogText& log, const ErrorContext& context) {
  const std::vector<Library> nearby = context.find_rows<Library>(kLibraries);
  if (!nearby.empty()) return std::string(nearby.front().name);
  for (const Library& library : kLibraries) {
    if (Regex(library.pattern).find_first(log.compact)) return std::string(library.name);
  }
  return "";
}

std::string find_version(const LogText& log, std::string_view library) {
  for (const VersionFormat& format : kVersionFormats) {
    if (format.library != library) continue;
    if (const std::optional<RegexMatch> match = Regex(format.pattern).find_first(log.lines)) {
      return fmt::format("{} {:.20}", format.program, match->groups[1]);
    }
  }
  return "";
}

// A block format near the error, or else that of the model file, precedes the float types.
std::vector<ElementType> find_types(const LogText& log, const ErrorContext& context) {
  const std::string block_format = "(iq4_nl | iq4_xs | mxfp4 | q[45]_[01] | q8_0 | q[2-6]_k)";
  std::vector<RegexMatch> matches = context.find_matches("(?i)" + block_format);
  if (matches.empty()) {
    matches = Regex("(?i) f(?:ile_?)?type= (?:mostly)?" + block_format).find_all(log.compact, 1);
  }
  std::vector<ElementType> types;
  if (!matches.empty()) types.push_back(*parse_element_type(to_lower_case(matches[0].groups[1])));
  for (const TypeName& name : context.find_rows<TypeName>(kFloatTypeNames))
    types.push_back(name.type);
  return types;
}

int64_t parse_extent(std::string_view digits) { return std::stoll(std::string(digits)); }

std::vector<Extents> find_shapes(const ErrorContext& context) {
  const std::vector<RegexMatch> products =
      context.find_matches(R"((?i) m=?(\d{1,9}) ,? n=?(\d{1,9}) ,? k=?(\d{1,9}))");
  if (!products.empty()) {
    const std::vector<std::string_view>& groups = products.front().groups;
    const int64_t depth = parse_extent(groups[3]);
    return {{parse_extent(groups[1]), depth}, {depth, parse_extent(groups[2])}};
  }
  const Regex number(R"(\d+)");
  std::vector<Extents> shapes;
  for (const RegexMatch& match : context.find_matches(R"((?|
      ( (?i: shape | size ) | (?<![a-z]) ne ) [=:]? [(\[{]{1,2} ( \d{1,9} (?: ,\d{1,9} ){1,5} ) [)\]}]
    | (tensor) < ( \d{1,9} (?: x\d{1,9} ){1,5} ) x ))")) {
    std::vector<RegexMatch> extents = number.find_all(match.groups[2], kMaxRank);
    // ggml lists the fastest axis first.
    if (match.groups[1] == "ne") std::ranges::reverse(extents);
    Extents shape;
    for (const RegexMatch& extent : extents) shape.push_back(parse_extent(extent.groups[0]));
    if (shapes.size() < kMaxShapeCount && std::ranges::count(shapes, shape) == 0)
      shapes.push_back(shape);
  }
  return shapes;
}

}  // namespace

LogFacts extract_log_facts(const LogText& log, std::optional<size_t> error_position,
                           std::string_view library) {
  if (!error_position) {
    if (const auto match = Regex(kAnyError).find_first(log.compact))
      error_position = match->position;
  }
  const ErrorContext context(log.compact, error_position.value_or(log.compact.size()));
  LogFacts facts{.error = error_position ? log.get_line(*error_position) : "",
                 .library = library.empty() ? find_library(log, context) : std::string(library),
                 .devices = parse_log_devices(log),
                 .types = find_types(log, context),
                 .shapes = find_shapes(context)};
  facts.version = find_version(log, facts.library);
  const std::vector<OpName> ops = context.find_rows<OpName>(kOpNames, "(?i)");
  if (!ops.empty()) facts.op = ops.front().op;
  return facts;
}

}  // namespace temper::fuzz
