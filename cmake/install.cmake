# `cmake --install` and the Debian package: the program with its adapters and completions, and the
# runtime as static libraries with a CMake package.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS temper EXPORT TemperProgram)
set(shared "${CMAKE_INSTALL_DATADIR}")
install(DIRECTORY adapters DESTINATION "${shared}/temper" USE_SOURCE_PERMISSIONS
        PATTERN "*_test.py" EXCLUDE PATTERN __pycache__ EXCLUDE)
install(DIRECTORY regression/cases regression/logs DESTINATION "${shared}/temper")
install(DIRECTORY docs/ DESTINATION "${shared}/doc/temper/docs")
install(FILES README.md CHANGELOG.md LICENSE DESTINATION "${shared}/doc/temper")
install(FILES cli/completions/temper.bash RENAME temper
        DESTINATION "${shared}/bash-completion/completions")
install(FILES cli/completions/_temper DESTINATION "${shared}/zsh/vendor-completions")

set(headers "${CMAKE_INSTALL_INCLUDEDIR}/temper")
install(TARGETS
  temper_runtime temper_base temper_graph temper_schedule temper_gpu temper_gpu_sim temper_gpu_cuda
  temper_cpu temper_rig temper_formats temper_text temper_quantize temper_model temper_store
  temper_engine
  EXPORT TemperRuntime ARCHIVE DESTINATION "${CMAKE_INSTALL_LIBDIR}/temper"
  INCLUDES DESTINATION "${headers}")

get_target_property(xgrammar_library Temper::xgrammar IMPORTED_LOCATION)
cmake_path(GET xgrammar_library PARENT_PATH xgrammar_prefix)
install(FILES "${xgrammar_library}" DESTINATION "${CMAKE_INSTALL_LIBDIR}/temper")
install(FILES "${xgrammar_prefix}/LICENSE" "${xgrammar_prefix}/NOTICE"
        DESTINATION "${shared}/doc/temper/xgrammar")

# The headers that the manual lists, and those that they include.
set(pending base/error.h engine/embeddings.h engine/engine.h engine/open_model.h
            engine/speculation/draft_model.h graph/graph.h
            formats/model_file.h model/model.h model/placement.h rig/rig.h schedule/scheduler.h)
set(installed "")
while(pending)
  list(POP_FRONT pending header)
  if(header IN_LIST installed)
    continue()
  endif()
  list(APPEND installed ${header})
  cmake_path(GET header PARENT_PATH directory)
  install(FILES runtime/${header} DESTINATION "${headers}/runtime/${directory}")
  file(STRINGS runtime/${header} includes REGEX "^#include \"runtime/")
  list(TRANSFORM includes REPLACE "^#include \"runtime/([^\"]+)\".*" "\\1")
  list(APPEND pending ${includes})
endwhile()

set(package "${CMAKE_INSTALL_LIBDIR}/cmake/Temper")
get_target_property(cuda_links temper_gpu_cuda LINK_LIBRARIES)
string(REGEX MATCH "CUDA::" links_cuda "${cuda_links}")
configure_file(cmake/TemperConfig.cmake.in TemperConfig.cmake @ONLY)
write_basic_package_version_file(TemperConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(EXPORT TemperProgram NAMESPACE Temper:: DESTINATION "${package}")
install(EXPORT TemperRuntime NAMESPACE Temper:: DESTINATION "${package}")
install(FILES "${PROJECT_BINARY_DIR}/TemperConfig.cmake" cmake/add_cases.cmake
              "${PROJECT_BINARY_DIR}/TemperConfigVersion.cmake" DESTINATION "${package}")

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_NAME temper)
set(CPACK_PACKAGE_CONTACT "The Temper maintainers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "LLM runtime, with a reference and a harness to test runtimes")
set(CPACK_PACKAGE_DESCRIPTION "Runs and serves models, and checks each step against a reference.")
set(CPACK_PACKAGE_DIRECTORY "${PROJECT_BINARY_DIR}")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# The stack of a crash is read with addr2line, so the program keeps its symbols.
set(CPACK_DEBIAN_PACKAGE_DEPENDS "binutils, ca-certificates")
# What linking to the library takes, and what the adapters do.
file(STRINGS ci/packages lines REGEX "^build:")
string(REGEX MATCHALL "lib[^ ;]+-dev|nlohmann[^ ;]+" link_packages "${lines}")
list(JOIN link_packages ", " link_packages)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "${link_packages}, pkg-config, python3-venv")
include(CPack)
