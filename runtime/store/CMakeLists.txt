find_package(CURL 7.85 REQUIRED GLOBAL)
find_package(OpenSSL REQUIRED GLOBAL)

temper_library(store COLD PUBLIC temper_text PRIVATE temper_model temper_quantize CURL::libcurl OpenSSL::Crypto)
