find_package(hwy REQUIRED)

temper_library(quantize PUBLIC temper_formats temper_cpu PRIVATE hwy::hwy)
