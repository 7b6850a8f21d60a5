// The route handlers. server.cc maps paths to them. A handler that takes a Call has a JSON body.
#pragma once

#include <string_view>

#include "runtime/server/call.h"
#include "runtime/server/service.h"

namespace temper::server::routes {

// ollama_routes.cc
void handle_generate(Service& service, Call& call);
void handle_chat(Service& service, Call& call);
void handle_embed(Service& service, Call& call);
void handle_legacy_embeddings(Service& service, Call& call);

// openai_routes.cc
inline constexpr std::string_view kModelsPath = "/v1/models/";
void handle_chat_completions(Service& service, Call& call);
void handle_completions(Service& service, Call& call);
void handle_embeddings(Service& service, Call& call);
void handle_list_models(Service& service, Exchange& exchange);
void handle_get_model(Service& service, Exchange& exchange);

// responses_route.cc
void handle_responses(Service& service, Call& call);

// anthropic_routes.cc
void handle_messages(Service& service, Call& call);
void handle_count_tokens(Service& service, Call& call);

// store_routes.cc
inline constexpr std::string_view kBlobsPath = "/api/blobs/";
void handle_tags(Service& service, Exchange& exchange);
void handle_copy(Service& service, Exchange& exchange);
void handle_delete(Service& service, Exchange& exchange);
void handle_head_blob(Service& service, Exchange& exchange);
void handle_upload_blob(Service& service, Exchange& exchange);
void handle_create(Service& service, Call& call);
void handle_pull(Service& service, Call& call);

// show_route.cc
void handle_show(Service& service, Call& call);

// status_routes.cc
void handle_root(Service& service, Exchange& exchange);
void handle_version(Service& service, Exchange& exchange);
void handle_ps(Service& service, Exchange& exchange);
void handle_health(Service& service, Exchange& exchange);
void handle_metrics(Service& service, Exchange& exchange);

// websocket_route.cc
void handle_websocket(Service& service, Exchange& exchange);

}  // namespace temper::server::routes
