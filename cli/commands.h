// The subcommands, each defined in its own *_command.cc.
#pragma once

#include "cli/command.h"

namespace temper::cli {

// Cases.
void add_fuzz_command(Command& root);
void add_replay_command(Command& root);
void add_reduce_command(Command& root);
void add_compare_command(Command& root);
void add_triage_command(Command& root);
void add_worker_command(Command& root);
void add_stress_command(Command& root);
void add_report_command(Command& root);

// Devices.
void add_devices_command(Command& root);

// Models.
void add_run_command(Command& root);
void add_embed_command(Command& root);
void add_bench_command(Command& root);
void add_plan_command(Command& root);
void add_perplexity_command(Command& root);
void add_quantize_command(Command& root);
void add_tokenize_command(Command& root);
void add_verify_command(Command& root);

// The store.
void add_store_commands(Command& root);

// The server.
void add_serve_command(Command& root);
void add_ps_command(Command& root);
void add_stop_command(Command& root);

}  // namespace temper::cli
