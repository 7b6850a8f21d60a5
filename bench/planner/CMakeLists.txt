if(NOT TEMPER_TESTS)
  return()
endif()

find_package(benchmark REQUIRED)
add_executable(planner_benchmark planner_benchmark.cc)
target_link_libraries(planner_benchmark PRIVATE
  temper_stress temper_schedule temper_cpu benchmark::benchmark)

set(TEMPER_GGML "" CACHE PATH "Prefix of an installed ggml, for the planner benchmark to compare with")
if(TEMPER_GGML)
  target_sources(planner_benchmark PRIVATE ggml_planner.cc)
  target_compile_definitions(planner_benchmark PRIVATE TEMPER_WITH_GGML)
  # Last in the search, since the prefix may hold other versions of our own libraries.
  target_compile_options(planner_benchmark PRIVATE -idirafter "${TEMPER_GGML}/include")
  target_link_libraries(planner_benchmark PRIVATE
    "${TEMPER_GGML}/lib/libggml-base.so" "${TEMPER_GGML}/lib/libggml-cpu.so")
endif()
