find_package(spdlog REQUIRED)
find_package(Threads REQUIRED GLOBAL)

temper_library(base PUBLIC fmt::fmt Threads::Threads PRIVATE spdlog::spdlog)
