temper_library(stress COLD DIRECTORIES suites PUBLIC temper_campaign temper_case temper_check
               PRIVATE temper_rig temper_schedule temper_targets)
add_subdirectory(report)

if(TEMPER_TESTS)
  foreach(suite cards concurrency extents faults huge limits soak)
    add_test(NAME stress/${suite} COMMAND temper stress --quick --seed 1 --out runs/${suite} ${suite})
  endforeach()
  # AddressSanitizer quarantines freed memory, up to this much.
  set_tests_properties(stress/soak PROPERTIES ENVIRONMENT ASAN_OPTIONS=quarantine_size_mb=1)
endif()
