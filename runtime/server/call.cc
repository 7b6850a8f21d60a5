#include "runtime/server/call.h"

namespace temper::server {
namespace {

int get_http_status(ErrorCode code) {
  switch (code) {
    case ErrorCode::invalid_argument:
    case ErrorCode::unsupported:
    case ErrorCode::limit_exceeded: return 400;
    case ErrorCode::not_found: return 404;
    case ErrorCode::cancelled: return 499;
    case ErrorCode::invalid_graph:
    case ErrorCode::invalid_model:
    case ErrorCode::out_of_memory:
    case ErrorCode::device_lost:
    case ErrorCode::internal: break;
  }
  return 500;
}

void write_stream_record(Exchange& exchange, Api api, std::string_view record) {
  if (api == Api::ollama) {
    exchange.write_stream_chunk("application/x-ndjson", fmt::format("{}\n", record));
  } else if (api == Api::openai) {
    exchange.write_stream_chunk("text/event-stream", fmt::format("data: {}\n\n", record));
  } else {
    const std::string_view rest = record.substr(std::string_view(R"({"type":")").size());
    exchange.write_stream_chunk(
        "text/event-stream",
        fmt::format("event: {}\ndata: {}\n\n", rest.substr(0, rest.find('"')), record));
  }
}

JsonText format_openai_error(const HttpError& error) {
  const char* type = error.get_status() < 500 ? "invalid_request_error" : "api_error";
  return JsonObjectText{{"message", error.what()},
                        {"type", error.get_status() == 404 ? "not_found_error" : type},
                        {"param", nullptr},
                        {"code", nullptr}};
}

JsonObjectText format_error(Api api, const HttpError& error, bool is_in_stream) {
  if (api == Api::ollama) return {{"error", error.what()}};
  if (api == Api::openai || (api == Api::responses && !is_in_stream))
    return {{"error", format_openai_error(error)}};
  JsonObjectText record{{"type", "error"}, {"error", format_openai_error(error)}};
  return api == Api::responses ? record.add_member("message", error.what()) : record;
}

}  // namespace

void read_json_body(std::string_view body, const std::function<void(Json)>& read_fields) {
  if (body.empty()) fail(ErrorCode::invalid_argument, "missing request body");
  try {
    const JsonDocument document(body, "the request");
    if (document.get_root().get_kind() != Json::Kind::object)
      document.get_root().throw_invalid("is not an object");
    read_fields(document.get_root());
  } catch (const Error& error) {
    // The JSON reader reports every error as `invalid_model`.
    if (error.code() != ErrorCode::invalid_model) throw;
    throw Error(ErrorCode::invalid_argument, error.what());
  }
}

std::optional<HttpError> catch_http_error(const std::function<void()>& route) {
  try {
    translate_bad_alloc(route);
    return std::nullopt;
  } catch (const HttpError& error) {
    return error;
  } catch (const Error& error) {
    return HttpError(get_http_status(error.code()), error.what());
  } catch (const std::exception& error) {
    return HttpError(500, error.what());
  }
}

void HttpCall::send(JsonObjectText record) {
  if (is_streaming()) write_stream_record(exchange_, api_, record.get_text());
}

void HttpCall::finish(JsonObjectText record) {
  if (!is_streaming()) return exchange_.respond(200, kJsonType, record.get_text());
  write_stream_record(exchange_, api_, record.get_text());
  if (api_ == Api::openai) write_stream_record(exchange_, api_, "[DONE]");
}

void send_error(Exchange& exchange, Api api, const HttpError& error) {
  const JsonObjectText record = format_error(api, error, exchange.has_responded());
  if (exchange.has_responded()) {
    write_stream_record(exchange, api, record.get_text());
  } else {
    exchange.respond(error.get_status(), kJsonType, record.get_text());
  }
}

}  // namespace temper::server
