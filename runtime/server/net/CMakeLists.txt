find_package(Boost 1.81 REQUIRED CONFIG)

temper_library(server_net COLD PUBLIC temper_base PRIVATE temper_formats Boost::headers)
