#include "fuzz/triage/triage.h"

#include <fmt/format.h>

#include <span>

#include "fuzz/triage/case_builders.h"
#include "fuzz/triage/regex.h"

namespace temper::fuzz {
namespace {

struct Signature {
  std::string_view family;
  std::string_view pattern;  // For LogText::compact.
  std::string_view about;
  void (*build)(Case&, const LogFacts&);
  std::string_view default_rig = "sim:8.6";  // Used if the log names no GPU.
  std::string_view library;                  // If empty, the log decides.
  std::string_view profile;                  // If empty, the case's last op decides.
};

constexpr Signature kExactSignatures[] = {
    {"graph capacity", R"(hash_set\.size >=)", "A graph outgrows the scheduler's table",
     build_table_overflow, "sim:8x6.1@11GiB", "ggml", "huge"},
    {"graph capacity", "out of free blocks", "A wide sum fragments an arena",
     build_fragmented_arena, "sim:8.6", "ggml", "huge"},
    // A build flag that sets one of these two limits is not a failure.
    {"graph capacity", "GGML_SCHED_MAX_SPLIT_INPUTS (?!=)", "One split has many inputs",
     build_many_input_split, "sim:2x8.6", "ggml", "huge"},
    {"graph capacity", "GGML_SCHED_MAX_BACKENDS (?!=)", "A graph spans many devices",
     build_all_gpu_chain, "sim:16x8.6", "ggml", "huge"},
    {"compiler assertion", "computeCapability not supported",
     "A tensor-core dot on a GPU that no table lists", build_tensor_core_dot, "sim:12.0", "triton"},
    {"compiler assertion", R"(idx < size\(\))", "A batched f32 dot with TF32 off",
     build_batched_ieee_dot, "sim:8.0", "triton"},
    {"missing kernel", "no device code compatible",
     "A dot on a GPU newer than the compiled architecture", build_old_architecture_dot, "sim:8.6",
     "ggml"},
};

constexpr Signature kFamilies[] = {
    {"illegal access",
     R"((?i) illegal (?: memory access | address | _address | instruction was ) | memory access fault
        | unspecified launch failure | invalid __(?:global|shared)__ (?:read|write))",
     "An op whose extents leave partial tiles", build_partial_tiles},
    {"illegal access", "(?i) misaligned _? address", "A dot of views that are not aligned",
     build_misaligned_view, "sim:9.0"},
    {"launch limits",
     R"((?i) invalid _? configuration | too many resources requested | launch_?out_?of_?resources
        | (?:cuda|hip|rocm) (?:error|\]|failed) [:;]? invalid argument | out of resource: (?:threads|registers)
        | maxComputeWorkGroupCount | (?: <= | < ) USHRT_MAX)",
     "An op with more rows than an axis of the grid has blocks", build_grid_overflow},
    {"shared memory",
     R"((?i) out of resource: (?:shared|tensor) memory | OutOfMemoryError: out of resource
        | out of shared memory | Hardware limit[a-z]*: \d{5}
        | too much shared data | <= [\w().\[\]>-]{0,48} smpb
        | (?: insufficient | not enough | exceeds? (?:the)? (?:available|device|max(?:imum)?)? ) shared memory
        | shared memory (?: size )? (?: too small | exceed | limit exceeded ) | MaxDynamicSharedMemorySize | mmq_x_best=0)",
     "An op whose tiles need much shared memory", build_wide_tiles},
    {"cuBLAS status",
     R"((?i) (?:cublas|hipblas|rocblas|cudnn)_status_(?!success) | Blas \w{0,12} launch failed
        | cublas (?:runtime)? (?:error|failure)
        | error: (?: the function failed to launch on the GPU | an unsupported value or parameter was
                  | the requested functionality is not supported | the library was not initialized
                  | the resource allocation failed | an internal operation failed ))",
     "A product that is large enough for cuBLAS", build_library_product},
    {"index assertion",
     R"((?i) srcIndex < srcSelectDimSize | index out of (?: bounds | range in self ) | device-side assert triggered
        | indices element out of data bounds | \( i0\d >= 0 && i0\d < ne0\d | t >= 0 && t < n_classes)",
     "A gather of every row of a table, the last one first. An index outside it is the caller's "
     "error",
     build_boundary_indices},
    {"compiler assertion",
     R"(PassManager::run failed | LLVM ERROR | PTXASError | ptxas (?:fatal|error) | Internal Triton PTX codegen error
        | (?: mlir | llvm | triton ) (?: :: | / ) .{0,400}? \K Assertion | IndexError: map::at | UNREACHABLE executed
        | failed to legalize operation)",
     "A dot whose extents leave partial tiles", build_library_product, "sim:8.6", "triton"},
    {"out of memory",
     R"((?i) out of (?:device)? memory | cudaMalloc failed | OutOfDeviceMemory | unable to allocate \w{0,12} buffer
        | failed to allocate (?: \w{0,12} buffer | memory ) | cudaErrorMemoryAllocation)",
     "A device allocation fails", build_allocation_failure, "sim:8.6", "", "faults"},
    {"missing kernel",
     R"((?i) no kernel image is available | invalid device function | with an unsupported toolchain
        | is not compatible with the current PyTorch)",
     "A dot on a GPU that the compiled architectures may not include", build_tensor_core_dot,
     "sim:6.1"},
};

// A failure of any family may end in one of these, so they are tried last.
constexpr Signature kGenericFailures[] = {
    {"library assertion",
     R"(GGML_ASSERT | GGML_ABORT | \.cuh?:\d+: (?: fatal | CUDA ) error 
        | (?i: (?:CUDA|ROCm|HIP|cuDNN) (?:runtime|kernel|driver)? (?:error|failure|failed) )
        | Error \[CUDA\] | ErrorDeviceLost)",
     "An op whose extents leave partial tiles", build_partial_tiles},
};

// Any program may fail so. It counts only in a log that names a library.
constexpr Signature kUnspecificFailures[] = {
    {"other crash",
     R"((?i) assertion | segmentation fault | segfault | SIG(?:SEGV|ABRT|BUS|ILL|FPE) | core dumped
        | process has terminated | CompilationError | InductorError)",
     "An op whose extents leave partial tiles", build_partial_tiles},
};

struct SignatureMatch {
  const Signature* signature = nullptr;
  size_t position = 0;
};

// Returns the earliest match, since later errors tend to be consequences of the first.
std::optional<SignatureMatch> find_signature(std::span<const Signature> table, const LogText& log) {
  std::optional<SignatureMatch> earliest;
  for (const Signature& signature : table) {
    const std::optional<RegexMatch> match = Regex(signature.pattern).find_first(log.compact);
    if (match && (!earliest || match->position < earliest->position)) {
      earliest = {&signature, match->position};
    }
  }
  return earliest;
}

std::string_view choose_profile(const Case& test_case) {
  const Op op = *parse_op(test_case.graphs.front().nodes.back().op);
  if (op == Op::dot) return "dots";
  return get_definition(op).kind == OpKind::contiguous ? "layers" : "fusion";
}

}  // namespace

TriageResult triage_log(std::string_view log) {
  const LogText text(log);
  std::optional<SignatureMatch> found = find_signature(kExactSignatures, text);
  const bool is_exact = found.has_value();
  if (!found) found = find_signature(kFamilies, text);
  if (!found) found = find_signature(kGenericFailures, text);
  if (!found) {
    LogFacts facts = extract_log_facts(text, std::nullopt);
    if (!facts.library.empty()) found = find_signature(kUnspecificFailures, text);
    if (!found) return {std::move(facts)};
  }

  const Signature& signature = *found->signature;
  LogFacts facts = extract_log_facts(text, found->position, signature.library);
  Case test_case{.about = fmt::format("{} (from a log: {})", signature.about, signature.family),
                 .rig = facts.devices.rig};
  if (test_case.rig.gpu_groups.empty()) test_case.rig = parse_rig(signature.default_rig);
  signature.build(test_case, facts);
  const bool runs_on_library = !facts.library.empty() && test_case.faults == Faults{};
  std::string target = runs_on_library ? facts.library : "temper";
  const std::string_view profile =
      signature.profile.empty() ? choose_profile(test_case) : signature.profile;
  return {std::move(facts), TriageMatch{is_exact, signature.family, std::move(test_case),
                                        std::move(target), profile}};
}

}  // namespace temper::fuzz
