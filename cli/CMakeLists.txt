find_package(CLI11 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(LIBEDIT REQUIRED IMPORTED_TARGET libedit)

# Each *_command.cc is one subcommand, or a few that belong together.
file(GLOB commands CONFIGURE_DEPENDS *_command.cc)
add_executable(temper main.cc activity.cc command.cc interrupt.cc output_path.cc terminal.cc
               ${commands})
add_executable(Temper::temper ALIAS temper)
set_target_properties(temper PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
target_compile_definitions(temper PRIVATE TEMPER_VERSION="${PROJECT_VERSION}")
temper_set_cold(temper)
# Parsing flags takes no time, and optimising CLI11 takes half a minute.
set_source_files_properties(command.cc PROPERTIES COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)
target_link_libraries(temper PRIVATE
  CLI11::CLI11
  PkgConfig::LIBEDIT
  temper_base
  temper_campaign
  temper_triage
  temper_engine
  temper_gpu_sim
  temper_graph
  temper_quantize
  temper_rig
  temper_server
  temper_store
  temper_text
  temper_stress
  temper_report
  temper_verify
)

if(TEMPER_TESTS)
  find_package(Python3 3.11 REQUIRED)
  foreach(name cases docs help input output terminal)
    add_test(NAME cli/${name}
             COMMAND Python3::Interpreter -B "${CMAKE_CURRENT_SOURCE_DIR}/${name}_test.py")
    set_tests_properties(cli/${name} PROPERTIES TIMEOUT 600 ENVIRONMENT
      "TEMPER=${PROJECT_BINARY_DIR}/temper;TEMPER_SANITIZERS=${TEMPER_SANITIZERS}")
  endforeach()
endif()
