#include "runtime/gpu/cuda/cublas.h"

#include <cublasLt.h>
#include <dlfcn.h>

#include <optional>

#include "runtime/base/error.h"
#include "runtime/base/log.h"
#include "runtime/graph/visit_type.h"

namespace temper::gpu::cuda {
namespace {

// The library is never unloaded, because it registers exit handlers.
class CublasLtFunctions {
  template <class Function>
  Function* load_symbol(const char* name) {
    void* address = library_ == nullptr ? nullptr : dlsym(library_, name);
    are_loaded = are_loaded && address != nullptr;
    return reinterpret_cast<Function*>(address);
  }

  void* library_ =
      dlopen(fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR).c_str(), RTLD_NOW | RTLD_LOCAL);

 public:
  bool are_loaded = true;

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is the name being declared.
#define TEMPER_FUNCTION(name) \
  decltype(&cublasLt##name) name = load_symbol<decltype(cublasLt##name)>("cublasLt" #name)
  TEMPER_FUNCTION(Create);
  TEMPER_FUNCTION(Destroy);
  TEMPER_FUNCTION(GetStatusString);
  TEMPER_FUNCTION(Matmul);
  TEMPER_FUNCTION(MatmulAlgoGetHeuristic);
  TEMPER_FUNCTION(MatmulDescCreate);
  TEMPER_FUNCTION(MatmulDescDestroy);
  TEMPER_FUNCTION(MatmulDescSetAttribute);
  TEMPER_FUNCTION(MatmulPreferenceCreate);
  TEMPER_FUNCTION(MatmulPreferenceDestroy);
  TEMPER_FUNCTION(MatmulPreferenceSetAttribute);
  TEMPER_FUNCTION(MatrixLayoutCreate);
  TEMPER_FUNCTION(MatrixLayoutDestroy);
  TEMPER_FUNCTION(MatrixLayoutSetAttribute);
#undef TEMPER_FUNCTION
  // NOLINTEND(bugprone-macro-parentheses)

  void check_status(cublasStatus_t status) const {
    if (status == CUBLAS_STATUS_SUCCESS) return;
    fail(status == CUBLAS_STATUS_ALLOC_FAILED ? ErrorCode::out_of_memory : ErrorCode::internal,
         "cuBLASLt: {}", GetStatusString(status));
  }
};

template <class Handle>
using OwnedHandle = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

constexpr cudaDataType_t get_data_type(float /*value*/) { return CUDA_R_32F; }
constexpr cudaDataType_t get_data_type(Float16 /*value*/) { return CUDA_R_16F; }
constexpr cudaDataType_t get_data_type(BFloat16 /*value*/) { return CUDA_R_16BF; }

cudaDataType_t get_data_type(ElementType type) {
  return visit_float(type, []<class T>(std::type_identity<T>) { return get_data_type(T{}); });
}

// The cuBLASLt compute type and the numerical implementations that an algorithm may use.
struct ComputeMode {
  cublasComputeType_t compute;
  uint64_t implementation_mask;
};

// The implementation mask enforces the compute type: no default or environment variable can enable
// TF32, emulation or 16-bit accumulation. NVIDIA_TF32_OVERRIDE=0 only disables TF32, which is
// permitted.
ComputeMode get_compute_mode(Gemm::Math math) {
  const uint64_t f32_accumulator_mask = ~uint64_t{CUBLASLT_NUMERICAL_IMPL_FLAGS_ACCUMULATOR_16F};
  switch (math) {
    case Gemm::Math::tf32: return {CUBLAS_COMPUTE_32F_FAST_TF32, f32_accumulator_mask};
    case Gemm::Math::half: return {CUBLAS_COMPUTE_32F, f32_accumulator_mask};
    case Gemm::Math::pedantic: break;
  }
  return {CUBLAS_COMPUTE_32F_PEDANTIC, CUBLASLT_NUMERICAL_IMPL_FLAGS_FMA |
                                           CUBLASLT_NUMERICAL_IMPL_FLAGS_ACCUMULATOR_32F |
                                           CUBLASLT_NUMERICAL_IMPL_FLAGS_INPUT_32F};
}

// The cuBLASLt descriptors of one Gemm. Each attribute has the type that cublasLt.h documents.
class GemmDescriptors {
 public:
  GemmDescriptors(const CublasLtFunctions& library, const Gemm& gemm)
      : functions_(library),
        gemm_(gemm),
        operation_(create_operation()),
        a_(create_layout(gemm.a, get_data_type(gemm.type), gemm.m, gemm.k)),
        b_(create_layout(gemm.b, get_data_type(gemm.type), gemm.k, gemm.n)),
        c_(create_layout(gemm.c, CUDA_R_32F, gemm.m, gemm.n)) {}

  // Returns the heuristic's first algorithm. It depends on the declared alignments, not on the
  // pointers, so every run gets the same one.
  std::optional<cublasLtMatmulAlgo_t> find_algorithm(cublasLtHandle_t handle) const {
    cublasLtMatmulPreference_t raw = nullptr;
    functions_.check_status(functions_.MatmulPreferenceCreate(&raw));
    const OwnedHandle<cublasLtMatmulPreference_t> preference(raw,
                                                             functions_.MatmulPreferenceDestroy);
    const auto set_attribute = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
      functions_.check_status(
          functions_.MatmulPreferenceSetAttribute(raw, name, &value, sizeof(value)));
    };
    set_attribute(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{gemm_.workspace_bytes});
    // Partial sums go through the workspace in f32.
    set_attribute(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                  uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    set_attribute(CUBLASLT_MATMUL_PREF_IMPL_MASK, get_compute_mode(gemm_.math).implementation_mask);
    set_attribute(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, gemm_.a.alignment);
    set_attribute(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, gemm_.b.alignment);
    set_attribute(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, gemm_.c.alignment);
    set_attribute(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, gemm_.c.alignment);

    cublasLtMatmulHeuristicResult_t result{};
    int algorithm_count = 0;
    const cublasStatus_t status =
        functions_.MatmulAlgoGetHeuristic(handle, operation_.get(), a_.get(), b_.get(), c_.get(),
                                          c_.get(), raw, 1, &result, &algorithm_count);
    if (status != CUBLAS_STATUS_SUCCESS || algorithm_count == 0 ||
        result.state != CUBLAS_STATUS_SUCCESS)
      return std::nullopt;
    return result.algo;
  }

  void run(cublasLtHandle_t handle, const cublasLtMatmulAlgo_t& algorithm,
           cudaStream_t stream) const {
    const float alpha = 1;
    const float beta = gemm_.accumulates ? 1 : 0;  // With 0, the previous output is not read.
    functions_.check_status(functions_.Matmul(handle, operation_.get(), &alpha, gemm_.a.data,
                                              a_.get(), gemm_.b.data, b_.get(), &beta, gemm_.c.data,
                                              c_.get(), gemm_.c.data, c_.get(), &algorithm,
                                              gemm_.workspace, gemm_.workspace_bytes, stream));
  }

 private:
  OwnedHandle<cublasLtMatmulDesc_t> create_operation() const {
    cublasLtMatmulDesc_t raw = nullptr;
    functions_.check_status(
        functions_.MatmulDescCreate(&raw, get_compute_mode(gemm_.math).compute, CUDA_R_32F));
    OwnedHandle<cublasLtMatmulDesc_t> operation(raw, functions_.MatmulDescDestroy);
    const auto set_attribute = [&](cublasLtMatmulDescAttributes_t name,
                                   const Gemm::Matrix& matrix) {
      const int32_t value = matrix.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
      functions_.check_status(functions_.MatmulDescSetAttribute(raw, name, &value, sizeof(value)));
    };
    set_attribute(CUBLASLT_MATMUL_DESC_TRANSA, gemm_.a);
    set_attribute(CUBLASLT_MATMUL_DESC_TRANSB, gemm_.b);
    return operation;
  }

  // A layout has the extents of the matrix as it is stored, before any transposition.
  OwnedHandle<cublasLtMatrixLayout_t> create_layout(const Gemm::Matrix& matrix, cudaDataType_t type,
                                                    int row_count, int column_count) const {
    if (matrix.is_transposed) std::swap(row_count, column_count);
    cublasLtMatrixLayout_t raw = nullptr;
    functions_.check_status(functions_.MatrixLayoutCreate(&raw, type, row_count, column_count,
                                                          matrix.leading_dimension));
    OwnedHandle<cublasLtMatrixLayout_t> layout(raw, functions_.MatrixLayoutDestroy);
    const auto set_attribute = [&](cublasLtMatrixLayoutAttribute_t name, auto value) {
      functions_.check_status(
          functions_.MatrixLayoutSetAttribute(raw, name, &value, sizeof(value)));
    };
    set_attribute(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, int32_t{gemm_.batch_count});
    set_attribute(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t{matrix.batch_stride});
    return layout;
  }

  const CublasLtFunctions& functions_;
  const Gemm& gemm_;
  OwnedHandle<cublasLtMatmulDesc_t> operation_;
  OwnedHandle<cublasLtMatrixLayout_t> a_;
  OwnedHandle<cublasLtMatrixLayout_t> b_;
  OwnedHandle<cublasLtMatrixLayout_t> c_;
};

class LoadedCublas final : public Cublas {
 public:
  LoadedCublas(const CublasLtFunctions& library, OwnedHandle<cublasLtHandle_t> handle)
      : functions_(library), handle_(std::move(handle)) {}

  bool has_algorithm(const Gemm& gemm) const override {
    return GemmDescriptors(functions_, gemm).find_algorithm(handle_.get()).has_value();
  }

  // cuBLASLt caches heuristic results, so repeating the query is cheap.
  void run(const Gemm& gemm, cudaStream_t stream) const override {
    const GemmDescriptors descriptors(functions_, gemm);
    const std::optional<cublasLtMatmulAlgo_t> algorithm = descriptors.find_algorithm(handle_.get());
    // An algorithm existed at kernel selection, but loading it requires free device memory.
    if (!algorithm) {
      fail(ErrorCode::out_of_memory, "cuBLASLt cannot load its kernel for {} x {} x {}", gemm.m,
           gemm.n, gemm.k);
    }
    descriptors.run(handle_.get(), *algorithm, stream);
  }

 private:
  CublasLtFunctions functions_;
  OwnedHandle<cublasLtHandle_t> handle_;
};

}  // namespace

std::unique_ptr<Cublas> Cublas::open() {
  const CublasLtFunctions library;
  cublasLtHandle_t handle = nullptr;
  if (!library.are_loaded || library.Create(&handle) != CUBLAS_STATUS_SUCCESS) {
    log(LogLevel::warning, "libcublasLt.so.{} {}, so large matmuls use Temper's own kernels",
        CUBLAS_VER_MAJOR,
        library.are_loaded ? "failed to initialize" : "is not on the library path");
    return nullptr;
  }
  return std::make_unique<LoadedCublas>(library,
                                        OwnedHandle<cublasLtHandle_t>(handle, library.Destroy));
}

}  // namespace temper::gpu::cuda
