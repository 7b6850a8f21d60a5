// A fake cuBLASLt with worst-case defaults: it uses TF32 wherever TF32 is not forbidden.
#include <cublasLt.h>

#include <cstring>

#include "runtime/gpu/cuda/fake/host.h"

using namespace temper;
using namespace temper::gpu;
using namespace temper::gpu::cuda::fake;

struct cublasLtContext {
  int device;
};

namespace {

// The attributes of any descriptor, by enumerator. Unset attributes are 0.
using AttributeMap = std::map<int, int64_t>;

AttributeMap& get_attributes(void* descriptor) { return *static_cast<AttributeMap*>(descriptor); }

template <class Descriptor>
cublasStatus_t create_descriptor(Descriptor** descriptor, AttributeMap defaults) {
  *descriptor = reinterpret_cast<Descriptor*>(create_handle(std::move(defaults)));
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t destroy_descriptor(void* descriptor) {
  destroy_handle(&get_attributes(descriptor));
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t reject_call(std::string rule) {
  FakeHost::get_instance().reject_call(std::move(rule));
  return CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t set_attribute(void* descriptor, int name, const void* value, size_t bytes,
                             bool is_64_bit) {
  if (bytes != (is_64_bit ? 8 : 4))
    return reject_call("an attribute must have its documented size");
  std::memcpy(&(get_attributes(descriptor)[name] = 0), value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t run_api_call(cublasLtHandle_t handle, const std::function<cudaError_t()>& body,
                            std::string_view function = __builtin_FUNCTION()) {
  if (handle->device != FakeHost::get_current_device())
    return reject_call("the handle's GPU must be current");
  return FakeHost::get_instance().run_api_call(function, body) == cudaSuccess
             ? CUBLAS_STATUS_SUCCESS
             : CUBLAS_STATUS_EXECUTION_FAILED;
}

// The contents of the opaque algorithm that the heuristic returns for cublasLtMatmul.
struct Algorithm {
  Gemm::Math math;
  uint32_t alignments[3];
  size_t workspace_bytes;
};

struct Operand {
  Gemm::Matrix matrix;
  int row_count;  // These two are of op(matrix).
  int column_count;
  int batch_count;
};

Operand make_operand(const void* data, cublasLtMatrixLayout_t layout, int64_t operation,
                     uint32_t alignment) {
  AttributeMap& attributes = get_attributes(layout);
  const auto get_int = [&](int name) { return static_cast<int>(attributes[name]); };
  Operand operand{{static_cast<std::byte*>(const_cast<void*>(data)), operation == CUBLAS_OP_T,
                   get_int(CUBLASLT_MATRIX_LAYOUT_LD),
                   attributes[CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET], alignment},
                  get_int(CUBLASLT_MATRIX_LAYOUT_ROWS),
                  get_int(CUBLASLT_MATRIX_LAYOUT_COLS),
                  get_int(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT)};
  if (operand.matrix.is_transposed) std::swap(operand.row_count, operand.column_count);
  return operand;
}

ElementType get_element_type(cublasLtMatrixLayout_t layout) {
  const int64_t type = get_attributes(layout)[CUBLASLT_MATRIX_LAYOUT_TYPE];
  if (type == CUDA_R_32F) return ElementType::f32;
  if (type == CUDA_R_16F) return ElementType::f16;
  if (type != CUDA_R_16BF) reject_call("the fake does not implement this data type");
  return ElementType::bf16;
}

}  // namespace

const char* cublasLtGetStatusString(cublasStatus_t /*status*/) { return "the call failed"; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  if (FakeHost::get_instance().error_by_function.contains("cublasLtCreate"))
    return CUBLAS_STATUS_NOT_INITIALIZED;
  *handle = create_handle(cublasLtContext{FakeHost::get_current_device()});
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  FakeHost::get_instance().invalidate_captures(handle->device);
  const cublasStatus_t status = run_api_call(handle, [] { return cudaSuccess; });
  destroy_handle(handle);
  return status;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation,
                                        cublasComputeType_t compute, cudaDataType_t scale) {
  if (scale != CUDA_R_32F) return reject_call("f32 compute requires an f32 scale type");
  return create_descriptor(operation, {{CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, compute}});
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t name,
                                              const void* value, size_t bytes) {
  return set_attribute(operation, name, value, bytes, false);
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return destroy_descriptor(operation);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t column_count,
                                          int64_t leading_dimension) {
  return create_descriptor(layout, {{CUBLASLT_MATRIX_LAYOUT_TYPE, type},
                                    {CUBLASLT_MATRIX_LAYOUT_ROWS, rows},
                                    {CUBLASLT_MATRIX_LAYOUT_COLS, column_count},
                                    {CUBLASLT_MATRIX_LAYOUT_LD, leading_dimension},
                                    {CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 1}});
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t name,
                                                const void* value, size_t bytes) {
  return set_attribute(layout, name, value, bytes, name != CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT);
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return destroy_descriptor(layout);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return create_descriptor(preference, {{CUBLASLT_MATMUL_PREF_IMPL_MASK, -1},
                                        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 256},
                                        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 256},
                                        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 256}});
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void* value, size_t bytes) {
  return set_attribute(
      preference, name, value, bytes,
      name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES || name == CUBLASLT_MATMUL_PREF_IMPL_MASK);
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy_descriptor(preference);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t handle, cublasLtMatmulDesc_t /*operation*/, cublasLtMatrixLayout_t a,
    cublasLtMatrixLayout_t /*b*/, cublasLtMatrixLayout_t /*c*/, cublasLtMatrixLayout_t /*d*/,
    cublasLtMatmulPreference_t preference, int /*max_result_count*/,
    cublasLtMatmulHeuristicResult_t results[], int* result_count) {
  return run_api_call(handle, [&] {
    AttributeMap& preferences = get_attributes(preference);
    const auto get_alignment = [&](int name) { return static_cast<uint32_t>(preferences[name]); };
    Algorithm algorithm{Gemm::Math::half,
                        {get_alignment(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES),
                         get_alignment(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES),
                         get_alignment(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES)},
                        static_cast<size_t>(preferences[CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES])};
    if (get_element_type(a) == ElementType::f32) {
      const bool allows_tf32 = (preferences[CUBLASLT_MATMUL_PREF_IMPL_MASK] &
                                CUBLASLT_NUMERICAL_IMPL_FLAGS_INPUT_TF32) != 0;
      algorithm.math = allows_tf32 ? Gemm::Math::tf32 : Gemm::Math::pedantic;
    }
    results[0] = {.state = CUBLAS_STATUS_SUCCESS};
    std::memcpy(&results[0].algo, &algorithm, sizeof(algorithm));
    *result_count = 1;
    return cudaSuccess;
  });
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a_data,
                              cublasLtMatrixLayout_t a_layout, const void* b_data,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c_data,
                              cublasLtMatrixLayout_t c_layout, void* d_data,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* opaque,
                              void* workspace, size_t workspace_bytes, cudaStream_t stream) {
  Algorithm algorithm{};
  std::memcpy(&algorithm, opaque, sizeof(algorithm));
  AttributeMap& attributes = get_attributes(operation);
  const Operand a = make_operand(a_data, a_layout, attributes[CUBLASLT_MATMUL_DESC_TRANSA],
                                 algorithm.alignments[0]);
  const Operand b = make_operand(b_data, b_layout, attributes[CUBLASLT_MATMUL_DESC_TRANSB],
                                 algorithm.alignments[1]);
  const Operand d = make_operand(d_data, d_layout, CUBLAS_OP_N, algorithm.alignments[2]);
  if (a.row_count != d.row_count || a.column_count != b.row_count ||
      b.column_count != d.column_count || a.batch_count != d.batch_count ||
      b.batch_count != d.batch_count) {
    return reject_call("the layouts' extents must agree");
  }
  const bool accumulates =
      *static_cast<const float*>(beta) == 1 && c_data == d_data && c_layout == d_layout;
  if (get_element_type(a_layout) != get_element_type(b_layout) ||
      get_element_type(d_layout) != ElementType::f32 || *static_cast<const float*>(alpha) != 1 ||
      (*static_cast<const float*>(beta) != 0 && !accumulates)) {
    return reject_call("the simulator does not implement this matmul");
  }
  if (workspace_bytes < algorithm.workspace_bytes)
    return reject_call("the workspace is smaller than declared");
  const Gemm gemm{get_element_type(a_layout),
                  algorithm.math,
                  d.row_count,
                  d.column_count,
                  a.column_count,
                  d.batch_count,
                  a.matrix,
                  b.matrix,
                  d.matrix,
                  static_cast<std::byte*>(workspace),
                  workspace_bytes,
                  accumulates};
  return run_api_call(handle,
                      [&] { return FakeHost::get_instance().submit(stream, {gemm, "a matmul"}); });
}
