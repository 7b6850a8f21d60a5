#include "runtime/server/fields.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <ctime>
#include <limits>

#include "runtime/formats/printable.h"

namespace temper::server {
namespace {

constexpr Seconds kForever{std::numeric_limits<double>::infinity()};

// Removes one number and its unit from the front of `text`, and returns the value in seconds.
std::optional<double> consume_duration_term(std::string_view& text) {
  constexpr std::array<std::pair<std::string_view, double>, 7> kUnits = {{{"ns", 1e-9},
                                                                          {"us", 1e-6},
                                                                          {"\u00b5s", 1e-6},
                                                                          {"ms", 1e-3},
                                                                          {"s", 1},
                                                                          {"m", 60},
                                                                          {"h", 3600}}};
  const std::string_view digits = text.substr(0, text.find_first_not_of("0123456789."));
  double number = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (error != std::errc()) return std::nullopt;
  text.remove_prefix(static_cast<size_t>(end - text.data()));
  for (const auto& [unit, seconds] : kUnits) {
    if (!text.starts_with(unit)) continue;
    text.remove_prefix(unit.size());
    return number * seconds;
  }
  return std::nullopt;
}

}  // namespace

std::string read_model_name(Json body) {
  std::string_view name = body["model"].get_string_or("");
  if (name.empty()) name = body["name"].get_string_or("");
  if (name.empty()) fail(ErrorCode::invalid_argument, "model is required");
  return std::string(name);
}

RequestOptions read_request_options(Json body) {
  RequestOptions request_options{.model = read_model_name(body),
                                 .parameters = read_model_parameters(body["options"])};
  if (const Json truncate = body["truncate"]; !truncate.is_null()) {
    request_options.allow_truncation = truncate.get_boolean();
  }
  if (const Json time = body["keep_alive"]; time.get_kind() == Json::Kind::string) {
    request_options.keep_alive = parse_keep_alive(time.get_string());
  } else if (!time.is_null()) {
    request_options.keep_alive = time.get_number() < 0 ? kForever : Seconds(time.get_number());
  }
  if (const Json priority = body["priority"]; !priority.is_null()) {
    request_options.priority = priority.get_integer();
    if (request_options.priority < -kMaxPriority || request_options.priority > kMaxPriority) {
      priority.throw_invalid(fmt::format("is not from -{0} to {0}", kMaxPriority));
    }
  }
  return request_options;
}

Parameters read_model_parameters(Json options) {
  Parameters parameters = read_parameters(options);
  if (is_field_set(options["mirostat"]))
    fail(ErrorCode::unsupported, "Temper does not support mirostat");
  for (const Json option : options) {
    const std::string_view name = option.get_key();
    if (!option.is_null() && !is_parameter_name(name)) {
      fail(ErrorCode::invalid_argument, "unknown option '{}'", make_printable(name));
    }
  }
  return parameters;
}

std::vector<std::string> read_texts(Json texts) {
  if (texts.is_null()) return {};
  if (texts.get_kind() != Json::Kind::list) return {std::string(texts.get_string())};
  std::vector<std::string> list;
  for (const Json text : texts) list.emplace_back(text.get_string());
  return list;
}

std::vector<Token> read_tokens(Json tokens) {
  std::vector<Token> ids;
  for (const Json token : tokens) {
    const int64_t id = token.get_integer();
    if (id < 0 || !std::in_range<Token>(id))
      token.throw_invalid("contains a number that is not a token id");
    ids.push_back(static_cast<Token>(id));
  }
  return ids;
}

std::vector<TextOrTokens> read_inputs(Json inputs) {
  if (inputs.get_kind() != Json::Kind::list) {
    const std::string text(inputs.get_string_or(""));
    return text.empty() ? std::vector<TextOrTokens>() : std::vector<TextOrTokens>{text};
  }
  if (inputs.size() > 0 && (*inputs.begin()).get_kind() == Json::Kind::integer)
    return {read_tokens(inputs)};
  if (inputs.size() > kMaxInputCount)
    inputs.throw_invalid(fmt::format("has more than {} elements", kMaxInputCount));
  std::vector<TextOrTokens> list;
  for (const Json input : inputs) {
    if (input.get_kind() != Json::Kind::list) {
      list.emplace_back(std::string(input.get_string()));
    } else if (input.size() > 0) {
      list.emplace_back(read_tokens(input));
    } else {
      input.throw_invalid("contains an empty array of tokens");
    }
  }
  return list;
}

Seconds parse_keep_alive(std::string_view text) {
  std::string_view rest = text.substr(text.starts_with('-') || text.starts_with('+') ? 1 : 0);
  if (rest == "0") return Seconds(0);
  double total = 0;
  do {
    const std::optional<double> seconds = consume_duration_term(rest);
    if (!seconds) {
      fail(ErrorCode::invalid_argument,
           "'{}' is not a duration such as 90s, 1h30m or -1s (forever)", make_printable(text));
    }
    total += *seconds;
  } while (!rest.empty());
  return text.starts_with('-') && total > 0 ? kForever : Seconds(total);
}

void EmbeddingInputs::read(Json body) {
  inputs_ = read_inputs(body["input"]);
  if (const Json dimensions = body["dimensions"]; !dimensions.is_null()) {
    if (dimensions.get_integer() < 0) dimensions.throw_invalid("is negative");
    dimension_count_ = dimensions.get_integer();
  }
}

EmbeddingResult EmbeddingInputs::embed(Service& service, const RequestOptions& request_options,
                                       const std::stop_token& cancel) const {
  EmbeddingResult result = service.embed(request_options, inputs_, cancel);
  for (Embedding& embedding : result.embeddings) {
    if (dimension_count_ > embedding.size()) {
      fail(ErrorCode::invalid_argument, "dimensions is {}, and the model's embeddings have {}",
           dimension_count_, embedding.size());
    }
    if (dimension_count_ > 0) embedding.resize(dimension_count_);
    normalize(embedding);
  }
  return result;
}

int64_t to_unix_seconds(std::chrono::system_clock::time_point time) {
  return std::chrono::floor<std::chrono::seconds>(time.time_since_epoch()).count();
}

std::string format_time(std::chrono::system_clock::time_point time) {
  const time_t seconds = to_unix_seconds(time);
  const std::chrono::nanoseconds rest = time.time_since_epoch() - std::chrono::seconds(seconds);
  tm calendar_time{};
  std::array<char, 32> text{};
  strftime(text.data(), text.size(), "%FT%T", gmtime_r(&seconds, &calendar_time));
  return fmt::format("{}.{:09}Z", text.data(), rest.count());
}

JsonText details_to_json(const ModelDetails& details) {
  return JsonObjectText{{"parent_model", ""},
                        {"format", details.format},
                        {"family", details.family},
                        {"families", JsonText::make_array(details.families)},
                        {"parameter_size", details.parameter_size},
                        {"quantization_level", details.quantization}};
}

void add_truncation_field(JsonObjectText& record, const Truncation& dropped) {
  if (dropped.token_count == 0) return;
  record.add_member("truncated", JsonObjectText{{"messages", dropped.message_count},
                                                {"tokens", dropped.token_count}});
}

void add_overflow_fields(JsonObjectText& response, const EmbeddingResult& result) {
  add_truncation_field(response, result.dropped);
  if (std::ranges::any_of(result.window_counts, [](size_t count) { return count > 1; })) {
    response.add_member("windows", JsonText::make_array(result.window_counts));
  }
}

}  // namespace temper::server
