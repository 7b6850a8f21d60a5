temper_library(model
  DIRECTORIES architectures convert kv_cache synthetic
  PUBLIC temper_schedule temper_formats temper_quantize
  PRIVATE temper_cpu temper_text
  TEST temper_rig temper_reference_models)
