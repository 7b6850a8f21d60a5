#include <sys/resource.h>
#include <unistd.h>

#include <memory>

#include "cli/activity.h"
#include "cli/commands.h"
#include "cli/interrupt.h"
#include "cli/model_flags.h"
#include "cli/server_address.h"
#include "cli/speculation_flags.h"
#include "runtime/base/machine.h"
#include "runtime/server/fields.h"
#include "runtime/server/runner/runner.h"
#include "runtime/server/server.h"
#include "runtime/text/pre_tokenizer_names.h"

namespace temper::cli {
namespace {

struct ServeFlags {
  server::ServerOptions options;
  ServerAddress host;
  SpeculationFlags speculation;
  std::string rig = "auto";
  bool is_deterministic = false;
  uint64_t thread_count = 0;
  std::string cache_type = "f16";
  std::string keep_alive = "5m";
  std::optional<std::string> memory;
};

server::ServerOptions make_server_options(const ServeFlags& flags) {
  server::ServerOptions options = flags.options;
  options.address = flags.host.get_address();
  options.access.api_key = ServerAddress::get_api_key();
  options.store = StoreOptions::from_environment();
  options.service.keep_alive = server::parse_keep_alive(flags.keep_alive);
  options.service.cache_type = parse_cache_type(flags.cache_type);
  options.pool.host_memory =
      flags.memory ? parse_bytes(*flags.memory) : get_usable_memory_bytes() / 10 * 9;
  options.pool.get_available_memory = read_available_memory_bytes;
  check_pre_tokenizer_name(options.service.pre_tokenizer);
  // /proc/self/exe still refers to the running binary after an upgrade replaces its file.
  std::vector<std::string> command = {"/proc/self/exe", "runner",
                                      "--rig",          to_string(parse_rig(flags.rig)),
                                      "--threads",      std::to_string(flags.thread_count)};
  if (flags.is_deterministic) command.emplace_back("--deterministic");
  flags.speculation.append_to(command);
  // A draft model that is missing or invalid is an error at startup, not in a request.
  if (const auto draft = flags.speculation.open_draft_file()) {
    check_draft_compatibility(*draft, *draft);
  }
  options.pool.start_runner = [command] { return server::spawn_runner(command); };
  return options;
}

ExitStatus run_server(const ServeFlags& flags) {
  const Interrupt interrupt;
  // The default soft limit on open files is below the connection limit.
  if (rlimit file_limit{}; getrlimit(RLIMIT_NOFILE, &file_limit) == 0) {
    file_limit.rlim_cur = file_limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &file_limit);
  }
  server::Server server(make_server_options(flags));
  fmt::print("listening on http://{}\n", server.get_address().to_string());
  flush_stdout();
  server.run(interrupt.get_token());
  return ExitStatus::ok;
}

void add_runner_command(Command& root) {
  const auto rig = std::make_shared<RigFlags>();
  const auto speculation = std::make_shared<SpeculationFlags>();
  Command command = root.add_hidden_command("runner");
  speculation->add_to(command);
  rig->add_to(command);
  rig->add_deterministic_flag(command);
  command.set_action([rig, speculation] {
    server::run_runner(
        server::Socket(STDIN_FILENO), ModelStore(), [&] { return rig->open_devices(); },
        {speculation->get_logit_row_count(), [&] { return speculation->open_draft_file(); }});
    return ExitStatus::ok;
  });
}

}  // namespace

void add_serve_command(Command& root) {
  const auto flags = std::make_shared<ServeFlags>();
  server::ServerOptions& options = flags->options;
  Command command = root.add_command(
      "serve", "Serve the store's models over Ollama's and OpenAI's APIs", "--host 127.0.0.1:8080");
  flags->host.add_to(command);
  command.add_option("--rig", flags->rig, "Devices: auto, cpu, cuda, cuda:0,1, ...");
  command.add_option("--threads", flags->thread_count,
                     "CPU threads of each model; by default one for each core");
  command.add_flag("--deterministic", flags->is_deterministic, kDeterministicHelp);
  flags->speculation.add_to(command);
  command.add_option("--context", options.service.context_length,
                     "Context length in tokens, unless num_ctx is set; by default 4096, or more "
                     "for a long prompt");
  command.add_option("--parallel", options.service.sequence_count,
                     "Maximum concurrent requests for each model");
  command.add_option("--cache-type", flags->cache_type,
                     "Format of the KV cache: f16, bf16, f32 or q8_0");
  command.add_option("--pre-tokenizer", options.service.pre_tokenizer,
                     "Pre-tokenizer for GGUF files that name none");
  command.add_option("--keep-alive", flags->keep_alive,
                     "Idle time before a model is unloaded; -1s is never");
  command.add_option("--memory", flags->memory, "Host memory for all models; by default 90% of it");
  command.add_option("--max-loaded", options.pool.max_runners, "Maximum number of loaded models");
  command.add_option("--max-queue", options.pool.max_waiting, "Maximum number of queued requests");
  command.add_option("--max-connections", options.max_connections, "Maximum number of connections");
  command.add_option("--client-timeout", options.http.io_timeout,
                     "Timeout for a request header, or for each 64 KiB transferred");
  command.add_option("--runner-timeout", options.pool.runner_timeout,
                     "Timeout for a model load, or for one engine step");
  command.add_option("--allow-origin", options.access.origins,
                     "A web origin to allow; may be repeated");
  command.add_option("--allow-host", options.access.hosts,
                     "A Host header to allow; may be repeated");
  command.add_flag("--open", options.access.allow_unauthenticated,
                   "Listen beyond loopback without TEMPER_API_KEY");
  command.set_action([flags] { return run_server(*flags); });
  add_runner_command(root);
}

}  // namespace temper::cli
