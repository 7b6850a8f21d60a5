temper_library(generate PUBLIC temper_case PRIVATE temper_quantize TEST temper_check)
