#include "runtime/server/request_schema.h"

#include "runtime/base/error.h"
#include "runtime/base/letter_case.h"
#include "runtime/base/log.h"
#include "runtime/formats/printable.h"
#include "runtime/store/parameters.h"

namespace temper::server {
namespace {

// Fields that change a result on another route, or in vLLM's or llama.cpp's server. A client that
// sets one expects an effect.
constexpr std::string_view kOtherGenerationFields =
    "add_generation_prompt add_special_tokens allowed_token_ids bad_words chat_template "
    "chat_template_kwargs continue_final_message dimensions documents dry_multiplier "
    "dynatemp_range enable_thinking format grammar guided_choice guided_grammar guided_json "
    "guided_regex ignore_eos images include_stop_str_in_output input json_schema length_penalty "
    "logit_bias lora max_completion_tokens max_tokens messages min_tokens n_predict prompt raw "
    "repetition_penalty response_format samplers stop_token_ids structured_outputs system template "
    "think tools top_n_sigma truncate_prompt_tokens use_beam_search xtc_probability";

bool is_listed(std::string_view names, std::string_view name) {
  return name.find(' ') == std::string_view::npos && !name.empty() &&
         fmt::format(" {} ", names).find(fmt::format(" {} ", name)) != std::string::npos;
}

bool is_implemented(const RequestSchema& schema, std::string_view name) {
  return is_listed(schema.implemented, name) || is_listed(schema.shared, name);
}

void check_field(Json field, const RequestSchema& schema) {
  const std::string_view name = field.get_key();
  if (field.is_null() || is_implemented(schema, name) || is_listed(schema.inert, name)) {
    return;
  }
  // Ollama matches field names in any letter case.
  const std::string lower_name = to_lower_case(name);
  if (is_implemented(schema, lower_name)) {
    fail(ErrorCode::invalid_argument, "the field '{}' must be spelled '{}'", name, lower_name);
  }
  if (is_listed(schema.unsupported, lower_name)) {
    if (is_field_set(field)) fail(ErrorCode::unsupported, "Temper does not support {}", name);
  } else if (is_listed(kOtherGenerationFields, lower_name)) {
    if (is_field_set(field)) {
      fail(ErrorCode::unsupported, "Temper does not support {} on this route", name);
    }
  } else if (is_implemented(schema, "options") && is_effective_parameter(lower_name)) {
    fail(ErrorCode::invalid_argument, "the field '{}' must be inside 'options'", name);
  } else {
    log(LogLevel::debug, "the request's field '{}' has no effect", make_printable(name));
  }
}

}  // namespace

bool is_field_set(Json value) {
  switch (value.get_kind()) {
    case Json::Kind::null: return false;
    case Json::Kind::boolean: return value.get_boolean();
    case Json::Kind::integer:
    case Json::Kind::real: return value.get_number() != 0;
    case Json::Kind::string: return !value.get_string().empty();
    case Json::Kind::list:
    case Json::Kind::object: break;
  }
  return value.size() > 0;
}

void check_fields(Json object, const RequestSchema& schema) {
  if (!object.is_null() && object.get_kind() != Json::Kind::object) {
    object.throw_invalid("is not an object");
  }
  for (const Json field : object) check_field(field, schema);
}

}  // namespace temper::server
