temper_library(check PUBLIC temper_case temper_schedule temper_trace
  PRIVATE temper_engine temper_quantize temper_reference_models temper_verify
  TEST temper_generate)
if(TEMPER_SANITIZERS MATCHES thread)
  set_source_files_properties(host_memory.cc PROPERTIES COMPILE_DEFINITIONS TEMPER_KEEPS_NEW)
endif()
