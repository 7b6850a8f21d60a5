include("${PROJECT_SOURCE_DIR}/cmake/xgrammar.cmake")

temper_library(engine
  DIRECTORIES speculation
  PUBLIC temper_model temper_store temper_text
  PRIVATE temper_cpu Temper::xgrammar
  TEST temper_rig temper_reference_models)
target_include_directories(temper_engine SYSTEM PRIVATE "${xgrammar_prefix}/include")
