#include "cli/commands.h"

namespace temper::cli {
namespace {

void add_commands(Command& root) {
  // Cases.
  add_fuzz_command(root);
  add_replay_command(root);
  add_reduce_command(root);
  add_compare_command(root);
  add_triage_command(root);
  add_worker_command(root);
  add_stress_command(root);
  add_report_command(root);

  // Devices.
  add_devices_command(root);

  // Models.
  add_run_command(root);
  add_embed_command(root);
  add_bench_command(root);
  add_plan_command(root);
  add_perplexity_command(root);
  add_tokenize_command(root);
  add_quantize_command(root);
  add_verify_command(root);

  // The store.
  add_store_commands(root);

  // The server.
  add_serve_command(root);
  add_ps_command(root);
  add_stop_command(root);
}

}  // namespace
}  // namespace temper::cli

int main(int argc, char** argv) {
  return temper::cli::run_program(argc, argv, temper::cli::add_commands);
}
