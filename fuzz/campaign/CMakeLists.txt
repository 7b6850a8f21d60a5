temper_library(campaign COLD PUBLIC temper_generate temper_reduce PRIVATE temper_text)

# The commit is looked up at every build, and its one-line source changes only when it does.
set(commit_source "${CMAKE_CURRENT_BINARY_DIR}/commit.cc")
add_custom_target(temper_commit
  COMMAND "${CMAKE_COMMAND}" "-DOUTPUT=${commit_source}" -P "${CMAKE_CURRENT_SOURCE_DIR}/commit.cmake"
  BYPRODUCTS "${commit_source}"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  COMMENT "Looking up the commit")
target_sources(temper_campaign PRIVATE "${commit_source}")
add_dependencies(temper_campaign temper_commit)

if(TEMPER_TESTS)
  add_test(NAME campaign/program
           COMMAND python3 -B "${CMAKE_CURRENT_SOURCE_DIR}/program_test.py" $<TARGET_FILE:temper>)
  add_test(NAME campaign/defect_pairs
           COMMAND python3 -B "${CMAKE_CURRENT_SOURCE_DIR}/defect_pairs.py" $<TARGET_FILE:temper> --quick)
  set_tests_properties(campaign/program campaign/defect_pairs PROPERTIES TIMEOUT 600)
endif()
