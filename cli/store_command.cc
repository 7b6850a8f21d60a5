// The pull, create, list, show, cp and rm commands.
#include <fmt/chrono.h>

#include <algorithm>
#include <array>

#include "cli/commands.h"
#include "cli/progress_display.h"
#include "cli/table.h"
#include "cli/time_span.h"
#include "runtime/base/error.h"
#include "runtime/base/letter_case.h"
#include "runtime/base/lines.h"
#include "runtime/formats/gguf.h"
#include "runtime/formats/json_writer.h"
#include "runtime/store/hub_cache.h"
#include "runtime/store/locate.h"
#include "runtime/store/modelfile.h"
#include "runtime/store/pull.h"

namespace temper::cli {
namespace {

constexpr auto kRequired = Command::Presence::required;

std::string format_age(std::chrono::system_clock::time_point time) {
  const auto age =
      std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now() - time);
  return age.count() < 1 ? "just now" : format_time_span(age) + " ago";
}

JsonObjectText summary_to_json(const ModelSummary& model) {
  const time_t modified = std::chrono::system_clock::to_time_t(model.modified);
  return {{"name", model.name},
          {"digest", model.digest},
          {"size", model.size},
          {"modified_at", fmt::format("{:%FT%TZ}", fmt::gmtime(modified))},
          {"family", model.details.family},
          {"parameter_size", model.details.parameter_size},
          {"quantization_level", model.details.quantization},
          {"read_only", model.is_read_only}};
}

// Returns the stored models and the downloaded hub files, newest first. A download has no digest.
std::vector<ModelSummary> list_models_and_downloads() {
  const ModelStore store;
  std::vector<ModelSummary> models = store.list_models();
  for (const HubDownload& download : list_hub_downloads(store.get_options())) {
    models.push_back(
        {.name = download.name, .size = download.size_bytes, .modified = download.modified});
  }
  std::ranges::stable_sort(models, std::greater(), &ModelSummary::modified);
  return models;
}

std::string format_modified_cell(const ModelSummary& model) {
  const std::string age = format_age(model.modified);
  if (model.is_read_only) return age + " (in Ollama's store)";
  return model.digest.empty() ? age + " (downloaded files)" : age;
}

void add_list_command(Command& root, const std::string& name, const std::string& summary) {
  struct Flags {
    std::string prefix;
    bool json = false;
  };
  const auto flags = std::make_shared<Flags>();
  Command command =
      summary.empty() ? root.add_hidden_command(name) : root.add_command(name, summary, "--json");
  command.add_option("PREFIX", flags->prefix, "List only the names with this prefix");
  command.add_flag("--json", flags->json, "Print one JSON object for each model");
  command.set_action([flags] {
    Table rows = {{"NAME", "ID", "SIZE", "MODIFIED"}};
    for (const ModelSummary& model : list_models_and_downloads()) {
      if (!to_lower_case(model.name).starts_with(to_lower_case(flags->prefix))) continue;
      if (flags->json) fmt::print("{}\n", summary_to_json(model).get_text());
      rows.push_back({model.name, model.digest.empty() ? "-" : model.digest.substr(0, 12),
                      format_bytes(model.size), format_modified_cell(model)});
    }
    if (!flags->json) print_table(rows);
    return ExitStatus::ok;
  });
}

Table make_parameter_rows(const ModelSettings& settings) {
  Table rows;
  for (const auto& [name, value] : format_parameters(settings.parameters))
    rows.push_back({name, value});
  return rows;
}

// Returns the first non-empty lines of each of `texts`, with "..." where more follow.
Table make_preview_rows(std::span<const std::string> texts) {
  constexpr size_t kPreviewLineCount = 2;
  Table rows;
  for (const std::string& text : texts) {
    std::vector<std::string_view> lines = split_lines(text);
    std::erase(lines, "");
    if (lines.size() > kPreviewLineCount) {
      lines.resize(kPreviewLineCount);
      lines.emplace_back("...");
    }
    for (const std::string_view line : lines) rows.push_back({std::string(line)});
  }
  return rows;
}

void print_overview(const StoredModel& model) {
  const Metadata metadata = read_gguf_metadata(model.weights_path);
  const auto architecture = metadata.get_or<std::string>("general.architecture", "");
  const auto format_integer_key = [&](const char* key) {
    const std::optional<int64_t> value = metadata.find<int64_t>(architecture + key);
    return value ? std::to_string(*value) : "unknown";
  };
  const auto print_section = [](const char* title, const Table& rows) {
    if (rows.empty()) return;
    fmt::print("  {}\n", title);
    print_table(rows, "    ");
    fmt::print("\n");
  };
  print_section("Model", {{"architecture", architecture},
                          {"parameters", model.details.parameter_size},
                          {"context length", format_integer_key(".context_length")},
                          {"embedding length", format_integer_key(".embedding_length")},
                          {"quantization", model.details.quantization}});
  print_section("Capabilities",
                {{metadata.contains(architecture + ".pooling_type") ? "embedding" : "completion"}});
  print_section("Parameters", make_parameter_rows(model.settings));
  print_section("System", make_preview_rows({&model.settings.system, 1}));
  print_section("License", make_preview_rows(model.settings.licenses));
}

struct ShowFlags {
  std::string model;
  bool modelfile = false;
  bool go_template = false;
  bool system = false;
  bool parameters = false;
  bool license = false;
  bool json = false;
};

ExitStatus show_model(const ShowFlags& flags) {
  if (std::ranges::count(std::array{flags.modelfile, flags.go_template, flags.system,
                                    flags.parameters, flags.license, flags.json},
                         true) > 1) {
    fail(ErrorCode::invalid_argument, "show takes one of its flags at a time");
  }
  const StoredModel model = ModelStore().get_model(flags.model);
  const ModelSettings& settings = model.settings;
  if (flags.modelfile) {
    fmt::print("{}", write_modelfile(model));
  } else if (flags.go_template) {
    fmt::print("{}", settings.go_template);
  } else if (flags.system) {
    fmt::print("{}\n", settings.system);
  } else if (flags.parameters) {
    print_table(make_parameter_rows(settings));
  } else if (flags.license) {
    for (const std::string& license : settings.licenses) fmt::print("{}\n", license);
  } else if (flags.json) {
    fmt::print(
        "{}\n",
        summary_to_json(model)
            .add_member("weights", model.weights_path)
            .add_member("template", settings.go_template)
            .add_member("system", settings.system)
            .add_member("parameters", JsonText::from_serialized(to_json(settings.parameters)))
            .add_member("messages", JsonText::from_serialized(to_json(settings.messages)))
            .add_member("licenses", JsonText::make_array(settings.licenses))
            .get_text());
  } else {
    print_overview(model);
  }
  return ExitStatus::ok;
}

void add_show_command(Command& root) {
  const auto flags = std::make_shared<ShowFlags>();
  Command command = root.add_command("show", "Describe a stored model", "terse --modelfile");
  command.add_option("MODEL", flags->model, "A name that list shows", kRequired);
  command.add_flag("--modelfile", flags->modelfile, "Print a Modelfile that recreates the model");
  command.add_flag("--template", flags->go_template, "Print its Go template");
  command.add_flag("--system", flags->system, "Print its system message");
  command.add_flag("--parameters", flags->parameters, "Print its parameters");
  command.add_flag("--license", flags->license, "Print its licenses");
  command.add_flag("--json", flags->json, "Print all of it as one JSON object");
  command.set_action([flags] { return show_model(*flags); });
}

void add_pull_command(Command& root) {
  struct Flags {
    std::string model;
    PullOptions options;
    bool json = false;
  };
  const auto flags = std::make_shared<Flags>();
  Command command = root.add_command("pull", "Fetch a model into the store, or repair it",
                                     "hf.co/HuggingFaceTB/SmolLM2-135M-Instruct");
  command.add_option("MODEL", flags->model,
                     "[HOST/][NAMESPACE/]MODEL[:TAG] or hf.co/OWNER/NAME[:QUANT]", kRequired);
  command.add_flag("--insecure", flags->options.insecure,
                   "Connect to the registry over plain HTTP");
  command.add_flag("--json", flags->json, "Print each step as a JSON object");
  command.set_action([flags] {
    ProgressDisplay display(flags->json);
    pull_model(ModelStore(), flags->model, flags->options, std::ref(display));
    return ExitStatus::ok;
  });
}

// Returns the stored name of the base model `from`, which is pulled first if it is a hub name.
std::string resolve_base_model(const ModelStore& store, const std::string& from,
                               const ProgressSink& progress) {
  if (store.contains(from)) return from;
  if (std::optional<std::string> name = find_stored_name(store, from)) return *name;
  if (!HubName::parse(from)) {
    fail(
        ErrorCode::not_found,
        "FROM '{0}' is neither a file nor a stored model; check the path, or run `temper pull {0}`",
        from);
  }
  pull_model(store, from, {}, progress);
  return from;
}

void add_create_command(Command& root) {
  struct Flags {
    std::string model;
    std::string file = "Modelfile";
    std::string quantize;
    std::string pre_tokenizer;
    bool json = false;
  };
  const auto flags = std::make_shared<Flags>();
  Command command =
      root.add_command("create", "Create a stored model from a Modelfile", "terse -f Modelfile");
  command.add_option("MODEL", flags->model, "Name of the new model", kRequired);
  command.add_option("-f,--file", flags->file, "The Modelfile, or - for standard input");
  command.add_option("-q,--quantize", flags->quantize,
                     "Convert the weights to a type such as q4_k_m");
  command.add_option("--pre-tokenizer", flags->pre_tokenizer,
                     "Store this pre-tokenizer name with the weights");
  command.add_flag("--json", flags->json, "Print each step as a JSON object");
  command.set_action([flags] {
    CreateSpec spec = read_modelfile(flags->file);
    spec.quantize = flags->quantize;
    spec.pre_tokenizer = flags->pre_tokenizer;
    const ModelStore store;
    ProgressDisplay display(flags->json);
    if (!spec.from.empty()) spec.from = resolve_base_model(store, spec.from, std::ref(display));
    create_model(store, flags->model, spec, std::ref(display));
    return ExitStatus::ok;
  });
}

void add_copy_command(Command& root) {
  const auto names = std::make_shared<std::pair<std::string, std::string>>();
  Command command =
      root.add_command("cp", "Copy a stored model to another name or tag", "terse terse:v1");
  command.add_option("SOURCE", names->first, "A name that list shows", kRequired);
  command.add_option("DESTINATION", names->second, "A model of this name is replaced", kRequired);
  command.set_action([names] {
    ModelStore().copy_model(names->first, names->second);
    fmt::print("copied '{}' to '{}'\n", names->first, names->second);
    return ExitStatus::ok;
  });
}

void add_remove_command(Command& root) {
  const auto names = std::make_shared<std::vector<std::string>>();
  Command command =
      root.add_command("rm", "Remove stored models, and the layers only they use", "terse:v1");
  command.add_option("MODEL", *names, "Names that list shows", kRequired);
  command.set_action([names] {
    for (const std::string& name : *names) {
      ModelStore().remove_model(name);
      fmt::print("deleted '{}'\n", name);
    }
    return ExitStatus::ok;
  });
}

}  // namespace

void add_store_commands(Command& root) {
  add_pull_command(root);
  add_create_command(root);
  add_list_command(root, "list", "List the stored models");
  add_list_command(root, "ls", "");
  add_show_command(root);
  add_copy_command(root);
  add_remove_command(root);
}

}  // namespace temper::cli
