// A model's default options, under the names that Modelfiles and Ollama's API give them.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "runtime/formats/json.h"

namespace temper {

// The name determines the type: `temperature` is always a double, and `stop` a list.
using ParameterValue = std::variant<bool, int64_t, double, std::vector<std::string>>;
using Parameters = std::map<std::string, ParameterValue, std::less<>>;

// Returns true for every name that Ollama accepts, or once did.
bool is_parameter_name(std::string_view name);
// Returns false for an unknown name, and for one that Ollama has removed.
bool is_effective_parameter(std::string_view name);

// Throws `invalid_argument` if `value` is outside the range of the parameter `name`.
void check_parameter_range(std::string_view name, double value);
void check_parameter_ranges(const Parameters& parameters);

// Parses a JSON object of parameters, skipping nulls and unknown names. A value of the wrong type
// throws `invalid_model`.
Parameters read_parameters(Json object);
std::string to_json(const Parameters& parameters);

// Parses `value` from one PARAMETER line into `parameters`. An unknown `name`, or a value that is
// malformed or out of range, throws `invalid_argument`.
void add_parameter(Parameters& parameters, std::string_view name, std::string_view value);

struct ParameterText {
  std::string name;
  std::string value;  // Strings are quoted.
};
// Returns one entry for each value, and one for each element of a list.
std::vector<ParameterText> format_parameters(const Parameters& parameters);

}  // namespace temper
