temper_library(verify
  PUBLIC temper_model temper_reference
  PRIVATE temper_reference_models temper_text temper_trace
  TEST temper_rig)
