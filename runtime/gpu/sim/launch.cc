// Instantiates every kernel for the host compiler.
#include "runtime/gpu/sim/kernel_body.h"

namespace temper::gpu::sim {

void run_launch(LaunchContext& context, const KernelLaunch& launch, int first_block) {
  std::visit(
      [&]<class Kernel>(const Kernel& kernel) {
        run_threads(context, launch.grid, Kernel::kMinSmVersion, run_kernel_body<Kernel>, &kernel,
                    first_block);
      },
      launch.kernel);
}

}  // namespace temper::gpu::sim
