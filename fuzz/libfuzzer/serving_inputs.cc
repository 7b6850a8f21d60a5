// Fuzzes the parsers of API requests and Modelfiles.

#include <array>

#include "fuzz/libfuzzer/expected_errors.h"
#include "fuzz/libfuzzer/input_files.h"
#include "runtime/server/routes.h"
#include "runtime/store/modelfile.h"
#include "runtime/text/unicode.h"

namespace temper::fuzz {
namespace {

using server::Call;
using server::Service;

struct Route {
  void (*handle)(Service&, Call&);
  std::string_view example;
};

// `pull` is excluded, because its model name selects a host to connect to.
constexpr Route kRoutes[] = {
    {server::routes::handle_generate,
     R"({"model":"a/b:c","prompt":"p","system":"s","template":"{{ .Prompt }}","context":[1,2],)"
     R"("keep_alive":"1h30m","options":{"temperature":0.5,"stop":["x"],"num_ctx":64}})"},
    {server::routes::handle_chat,
     R"({"model":"m","messages":[{"role":"user","content":"\u00e9","images":[]}],"think":false,)"
     R"("stream":false,"priority":-3,"truncate":true,"keep_alive":-1})"},
    {server::routes::handle_embed, R"({"model":"m","input":["a","b"],"dimensions":8})"},
    {server::routes::handle_legacy_embeddings, R"({"model":"m","prompt":"a"})"},
    {server::routes::handle_chat_completions,
     R"({"model":"m","messages":[{"role":"user","content":[{"type":"text","text":"a"}]}],"n":1,)"
     R"("max_tokens":5,"stop":"x","seed":1,"stream":true,"stream_options":{"include_usage":true}})"},
    {server::routes::handle_completions, R"({"model":"m","prompt":"a","top_p":0.5})"},
    {server::routes::handle_embeddings, R"({"model":"m","input":"a","encoding_format":"base64"})"},
    {server::routes::handle_chat_completions,
     R"({"model":"m","messages":[{"role":"assistant","tool_calls":[{"id":"a","function":{"name":"f",)"
     R"("arguments":"{}"}}]},{"role":"tool","tool_call_id":"a","content":"r"}],"logit_bias":{"1":2},)"
     R"("tools":[{"type":"function","function":{"name":"f"}}],"tool_choice":"required"})"},
    {server::routes::handle_responses,
     R"({"model":"m","input":[{"type":"function_call","call_id":"a","name":"f","arguments":"{}"},)"
     R"({"type":"function_call_output","call_id":"a","output":"r"}],"reasoning":{"effort":"low"},)"
     R"("text":{"format":{"type":"json_schema","schema":{}}}})"},
    {server::routes::handle_messages,
     R"({"model":"m","system":"s","messages":[{"role":"user","content":[{"type":"tool_result",)"
     R"("tool_use_id":"a","content":"r"}]}],"tools":[{"name":"f","input_schema":{}}],)"
     R"("tool_choice":{"type":"any"},"thinking":{"type":"enabled"}})"},
    {server::routes::handle_show, R"({"name":"m","verbose":true})"},
    {server::routes::handle_create,
     R"({"model":"n","from":"m","template":"{{ .System }}","license":["l"],)"
     R"("parameters":{"top_k":3},"messages":[{"role":"user","content":"a"}]})"},
};

class DiscardingCall : public Call {
 public:
  explicit DiscardingCall(std::string_view body) : Call(std::string(body), {}) {}

  void send(JsonObjectText record) override { finish(std::move(record)); }
  void finish(JsonObjectText record) override {
    const std::string& text = record.get_text();
    check_invariant(unicode::get_valid_prefix_size(text) == text.size(), "a record is valid UTF-8");
  }
};

// The first byte chooses the route, and the rest is the body.
std::string make_request_seed(Random& random) {
  const size_t route = random.next_below(std::size(kRoutes));
  return static_cast<char>(route) + std::string(kRoutes[route].example);
}

// The store is empty, so a valid request ends with 404 when its model is looked up.
InputResult run_request(std::string_view input) {
  if (input.empty()) return {};
  const TemporaryDirectory store;
  Service service({}, {}, {.directory = store.get_path()});
  DiscardingCall call(input.substr(1));
  const Route& route = kRoutes[static_cast<uint8_t>(input.front()) % std::size(kRoutes)];
  const std::optional<server::HttpError> error =
      server::catch_http_error([&] { route.handle(service, call); });
  check_invariant(!error || error->get_status() < 500,
                  "an invalid request gives a status below 500");
  return {.is_accepted = !error || error->get_status() == 404};
}

std::string make_modelfile_seed(Random& random) {
  constexpr std::array kInstructions = {"PARAMETER temperature 0.5\nparameter stop \"<end>\"\n",
                                        "# a comment\r\nSYSTEM \"\"\"Two\nlines\"\"\"\n",
                                        "TEMPLATE \"\"\"{{ .System }} {{ .Prompt }}\"\"\"\n",
                                        "MESSAGE user Is it?\nMESSAGE assistant \"yes\"\n",
                                        "LICENSE free\n"};
  const std::string first = random.choose(kInstructions);
  return "FROM base:tag\n" + first + random.choose(kInstructions);
}

// FROM may name any path, but it is only inspected: no model is created.
InputResult run_modelfile(std::string_view text) {
  const InputFiles files(text, {"Modelfile"});
  return run_allowing_rejection([&] { read_modelfile(files / "Modelfile"); });
}

}  // namespace

const InputKind kRequestInput{"request", make_request_seed, run_request};
const InputKind kModelfileInput{"modelfile", make_modelfile_seed, run_modelfile};

}  // namespace temper::fuzz
