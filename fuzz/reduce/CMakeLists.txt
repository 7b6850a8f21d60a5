temper_library(reduce COLD PUBLIC temper_targets TEST temper_generate)
