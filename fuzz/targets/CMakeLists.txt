temper_library(targets COLD PUBLIC temper_check temper_generate TEST temper_reduce)

set_source_files_properties(program_target.cc PROPERTIES
  COMPILE_DEFINITIONS TEMPER_VERSION="${PROJECT_VERSION}")

if(TEMPER_TESTS)
  # For mock_target_testing.h.
  target_compile_definitions(temper_targets INTERFACE
    TEMPER_MOCK_TARGET="${CMAKE_CURRENT_SOURCE_DIR}/mock/mock_target.py")
  set(adapters "${PROJECT_SOURCE_DIR}/adapters")
  target_compile_definitions(targets_test PRIVATE TEMPER_EXAMPLE_TARGET="${adapters}/example.py")
  find_package(Python3 3.11 REQUIRED)
  add_test(NAME targets/adapters
           COMMAND Python3::Interpreter -B "${adapters}/adapters_test.py" $<TARGET_FILE:temper>)
  add_test(NAME targets/ggml_adapter
           COMMAND Python3::Interpreter -B "${adapters}/ggml_test.py" WithoutLibrary)
  set_tests_properties(targets/ggml_adapter PROPERTIES ENVIRONMENT TEMPER=$<TARGET_FILE:temper>)
endif()
