#include "runtime/gpu/cuda/status.h"

namespace temper::gpu::cuda {
namespace {

std::string format_version(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

}  // namespace

ErrorCode get_error_code(cudaError_t status) {
  // Older toolkits have no enumerators for these two.
  constexpr int kContained = 226;
  constexpr int kTensorMemoryLeak = 721;
  switch (static_cast<int>(status)) {
    case cudaErrorMemoryAllocation: return ErrorCode::out_of_memory;
    case cudaErrorECCUncorrectable:
    case cudaErrorNvlinkUncorrectable:
    case kContained:
    case cudaErrorIllegalAddress:
    case cudaErrorLaunchTimeout:
    case cudaErrorAssert:
    case cudaErrorHardwareStackError:
    case cudaErrorIllegalInstruction:
    case cudaErrorMisalignedAddress:
    case cudaErrorInvalidAddressSpace:
    case cudaErrorInvalidPc:
    case cudaErrorLaunchFailure:
    case kTensorMemoryLeak:
    case cudaErrorMpsClientTerminated:
    case cudaErrorExternalDevice:
    case cudaErrorUnknown: return ErrorCode::device_lost;
    default: return ErrorCode::internal;
  }
}

bool is_success(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();
  return status == cudaSuccess;
}

void check_status(cudaError_t status, std::string_view operation) {
  if (is_success(status)) return;
  const ErrorCode code = get_error_code(status);
  fail(code, "{}: {} ({}){}", operation, cudaGetErrorString(status), cudaGetErrorName(status),
       code == ErrorCode::device_lost ? "; CUDA cannot be used again until the process restarts"
                                      : "");
}

std::string explain_unusable_gpu(cudaError_t status, int driver_version) {
  if (status == cudaErrorStubLibrary) {
    return "libcuda is the toolkit's stub; remove its `stubs` directory from LD_LIBRARY_PATH";
  }
  // Without a driver, the CUDA runtime reports that the driver is too old.
  if (driver_version == 0) return "no NVIDIA driver is installed; install one to use an NVIDIA GPU";
  switch (status) {
    case cudaErrorInsufficientDriver:
    case cudaErrorCallRequiresNewerDriver:
    case cudaErrorUnsupportedPtxVersion:
      return fmt::format(
          "the NVIDIA driver supports CUDA {}, and this Temper needs {}; update the driver, or "
          "build with an older CUDA Toolkit",
          format_version(driver_version), format_version(CUDART_VERSION));
    case cudaErrorSystemDriverMismatch:
    case cudaErrorCompatNotSupportedOnDevice:
      return "libcuda is not of the same version as the running NVIDIA driver; reboot after an "
             "update, and remove `compat` directories from LD_LIBRARY_PATH";
    case cudaErrorNoDevice:
      return "the NVIDIA driver finds no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES";
    case cudaErrorDevicesUnavailable:
    case cudaErrorMemoryAllocation:
      return "other programs use the GPU or its memory; nvidia-smi lists them, and its compute "
             "mode";
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
    case cudaErrorJitCompilerNotFound:
    case cudaErrorJitCompilationDisabled:
      return fmt::format(
          "this Temper, built with CUDA {}, has no code that the GPU can run ({}); add its "
          "capability to TEMPER_CUDA_TARGETS, with CUDA 12 for GPUs below 7.5",
          format_version(CUDART_VERSION), cudaGetErrorName(status));
    default:
      return fmt::format("CUDA error: {} ({}); check nvidia-smi", cudaGetErrorString(status),
                         cudaGetErrorName(status));
  }
}

}  // namespace temper::gpu::cuda
