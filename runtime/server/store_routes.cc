#include "runtime/server/completion_fields.h"
#include "runtime/server/fields.h"
#include "runtime/server/routes.h"
#include "runtime/store/blob_writer.h"
#include "runtime/store/create.h"
#include "runtime/store/pull.h"
#include "runtime/text/go_template.h"

namespace temper::server::routes {
namespace {

constexpr RequestSchema kCreateSchema = {
    .implemented =
        "model name stream from files template system messages parameters license quantize "
        "quantization",
    .inert = "requires capabilities",
    .unsupported =
        "adapters draft_files draft_quantize renderer parser remote_host info list modelfile path"};
// Ollama has removed the credentials.
constexpr RequestSchema kPullSchema = {.implemented = "model name stream insecure",
                                       .inert = "username password",
                                       .unsupported = "runner"};

// Runs the store operation `job`, and streams its progress to `call`.
void run_with_progress(Call& call, const std::function<void(const ProgressSink&)>& job) {
  job([&](const Progress& progress) {
    if (progress.status == "success") return;
    if (call.get_cancel_token().stop_requested())
      fail(ErrorCode::cancelled, "the request was cancelled");
    JsonObjectText record{{"status", progress.status}};
    if (!progress.digest.empty()) {
      record.add_member("digest", progress.digest)
          .add_member("total", progress.total)
          .add_member("completed", progress.completed);
    }
    call.send(std::move(record));
  });
  call.finish({{"status", "success"}});
}

// Parses the body of /api/create. It never sets `path`, so a client cannot name files on the
// server.
CreateSpec read_create_spec(Json body) {
  check_fields(body, kCreateSchema);
  CreateSpec spec{
      .from = std::string(body["from"].get_string_or("")),
      .settings = ModelSettings{.go_template = std::string(body["template"].get_string_or("")),
                                .system = std::string(body["system"].get_string_or("")),
                                .messages = read_messages(body["messages"]),
                                .parameters = read_model_parameters(body["parameters"]),
                                .licenses = read_texts(body["license"])},
      .quantize =
          std::string(body["quantize"].get_string_or(body["quantization"].get_string_or("")))};
  // Parse the template now, so that a syntax error is reported as the request's and not a model's.
  const GoTemplate checked(spec.settings.go_template);
  std::erase(spec.settings.licenses, "");
  for (const Json file : body["files"]) spec.files.emplace(file.get_key(), file.get_string());
  if (spec.from.empty() == spec.files.empty()) {
    fail(ErrorCode::invalid_argument, "exactly one of 'from' and 'files' is required");
  }
  return spec;
}

std::string get_digest_from_path(const Exchange& exchange) {
  return exchange.get_path().substr(kBlobsPath.size());
}

}  // namespace

void handle_tags(Service& service, Exchange& exchange) {
  std::vector<JsonText> entries;
  for (const ModelSummary& summary : service.get_store().list_models()) {
    entries.push_back(JsonObjectText{{"name", summary.name},
                                     {"model", summary.name},
                                     {"modified_at", format_time(summary.modified)},
                                     {"size", summary.size},
                                     {"digest", summary.digest},
                                     {"details", details_to_json(summary.details)}});
  }
  exchange.respond(200, kJsonType,
                   JsonObjectText{{"models", JsonText::make_array(entries)}}.get_text());
}

void handle_copy(Service& service, Exchange& exchange) {
  std::string source;
  std::string destination;
  read_json_body(exchange.read_body(), [&](Json body) {
    check_fields(body, {.implemented = "source destination"});
    source = body["source"].get_string();
    destination = body["destination"].get_string();
  });
  service.get_store().copy_model(source, destination);
  exchange.respond(200, "", "");
}

void handle_delete(Service& service, Exchange& exchange) {
  std::string name;
  read_json_body(exchange.read_body(), [&](Json body) {
    check_fields(body, {.implemented = "model name"});
    name = read_model_name(body);
  });
  service.get_store().remove_model(name);
  exchange.respond(200, "", "");
}

void handle_head_blob(Service& service, Exchange& exchange) {
  const std::string digest = get_digest_from_path(exchange);
  if (!service.get_store().has_blob(digest))
    fail(ErrorCode::not_found, "blob '{}' not found", digest);
  exchange.respond(200, "", "");
}

void handle_upload_blob(Service& service, Exchange& exchange) {
  const std::string digest = get_digest_from_path(exchange);
  std::optional<BlobWriter> writer;
  if (!service.get_store().has_blob(digest))
    writer.emplace(service.get_store().get_options().directory);
  // Read the body even if the blob exists: most clients read the response only after sending it
  // all.
  for (std::string_view chunk; !(chunk = exchange.read_chunk()).empty();) {
    if (writer) writer->write(chunk);
  }
  if (writer) writer->commit(digest);
  exchange.respond(writer ? 201 : 200, "", "");
}

void handle_create(Service& service, Call& call) {
  std::string name;
  CreateSpec spec;
  call.parse_body([&](Json body) {
    name = read_model_name(body);
    spec = read_create_spec(body);
    call.set_streaming(body["stream"].get_boolean_or(true));
  });
  run_with_progress(call, [&](const ProgressSink& progress) {
    create_model(service.get_store(), name, spec, progress);
  });
}

void handle_pull(Service& service, Call& call) {
  std::string name;
  PullOptions options{.cancel = call.get_cancel_token()};
  call.parse_body([&](Json body) {
    check_fields(body, kPullSchema);
    name = read_model_name(body);
    options.insecure = body["insecure"].get_boolean_or(false);
    call.set_streaming(body["stream"].get_boolean_or(true));
  });
  run_with_progress(call, [&](const ProgressSink& progress) {
    pull_model(service.get_store(), name, options, progress);
  });
}

}  // namespace temper::server::routes
