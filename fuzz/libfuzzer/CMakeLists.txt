temper_library(fuzz_inputs PUBLIC temper_base
  PRIVATE temper_check temper_generate temper_gpu_sim temper_server temper_text)
if(NOT TEMPER_LIBFUZZER)
  return()
endif()

# Tracing comparisons helps to guess a parser's bytes. In these loops it only takes half the time.
foreach(library cpu gpu_sim quantize reference reference_models)
  target_compile_options(temper_${library} PRIVATE -fno-sanitize-coverage=trace-cmp)
endforeach()
# Unrolled vector loops have no branch to discover, and instrumenting them takes minutes.
file(GLOB simd_sources "${PROJECT_SOURCE_DIR}/runtime/cpu/simd/*.cc")
set_source_files_properties(${simd_sources} TARGET_DIRECTORY temper_cpu
                            PROPERTIES COMPILE_OPTIONS -fno-sanitize=fuzzer-no-link
                                       SKIP_PRECOMPILE_HEADERS ON)

add_custom_target(fuzz_targets)
foreach(kind graph case rig card gguf model safetensors tokenizer template go_template request modelfile
        output schema)
  add_executable(fuzz_${kind} entry/entry.cc)
  target_compile_definitions(fuzz_${kind} PRIVATE TEMPER_INPUT_KIND="${kind}")
  target_link_libraries(fuzz_${kind} PRIVATE temper_fuzz_inputs)
  target_link_options(fuzz_${kind} PRIVATE -fsanitize=fuzzer)
  set_target_properties(fuzz_${kind} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
  add_dependencies(fuzz_targets fuzz_${kind})
  if(TEMPER_TESTS)
    add_test(NAME libfuzzer/${kind} COMMAND fuzz_${kind} -seed=1 -max_total_time=10 -max_len=16384)
  endif()
endforeach()
