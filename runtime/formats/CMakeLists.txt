find_package(nlohmann_json REQUIRED)

temper_library(formats PUBLIC temper_graph PRIVATE nlohmann_json::nlohmann_json)
