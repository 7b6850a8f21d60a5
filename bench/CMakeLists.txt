if(NOT TEMPER_TESTS)
  return()
endif()
find_package(benchmark REQUIRED)
find_package(hwy REQUIRED)

add_executable(kernel_benchmark kernel_benchmark.cc)
target_link_libraries(kernel_benchmark PRIVATE temper_cpu benchmark::benchmark ${CMAKE_DL_LIBS})

add_executable(grammar_benchmark grammar_benchmark.cc)
target_link_libraries(grammar_benchmark PRIVATE temper_engine benchmark::benchmark_main)

add_executable(ceiling ceiling/ceiling.cc ceiling/peak_rates.cc)
target_link_libraries(ceiling PRIVATE temper_model temper_cpu hwy::hwy benchmark::benchmark)
