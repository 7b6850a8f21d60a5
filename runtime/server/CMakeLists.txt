add_subdirectory(net)
add_subdirectory(runner)
add_subdirectory(pool)

find_package(OpenSSL REQUIRED)

temper_library(server COLD PUBLIC temper_server_pool PRIVATE OpenSSL::Crypto)
set_source_files_properties(status_routes.cc PROPERTIES
  COMPILE_DEFINITIONS TEMPER_VERSION="${PROJECT_VERSION}")

if(TEMPER_TESTS)
  find_package(Python3 3.11 REQUIRED)
  set(scripts "${CMAKE_CURRENT_SOURCE_DIR}/acceptance")
  if(TEMPER_SANITIZERS)
    set(sanitized --sanitized)
  endif()
  add_test(NAME server/api COMMAND Python3::Interpreter -B "${scripts}/api_test.py")
  add_test(NAME server/commands COMMAND Python3::Interpreter -B "${scripts}/commands_test.py")
  add_test(NAME server/output COMMAND Python3::Interpreter -B "${scripts}/output_test.py")
  add_test(NAME server/stress COMMAND Python3::Interpreter -B "${scripts}/stress.py" --seconds 8
    ${sanitized})
  set_tests_properties(server/api server/commands server/output server/stress PROPERTIES
    ENVIRONMENT "TEMPER=${PROJECT_BINARY_DIR}/temper" TIMEOUT 600)
endif()
