set(TEMPER_PYTHON "" CACHE FILEPATH "Build the Python package for this Python, which has nanobind")

temper_library(python COLD PUBLIC temper_targets)
if(NOT SKBUILD AND NOT TEMPER_PYTHON)
  return()
endif()

if(TEMPER_PYTHON)
  set(Python_EXECUTABLE "${TEMPER_PYTHON}")
endif()
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(python_module NB_SUPPRESS_WARNINGS module/module.cc)
# NB_SUPPRESS_WARNINGS covers only nanobind's headers.
target_compile_options(nanobind-static PRIVATE -w)
target_link_libraries(python_module PRIVATE temper_python)
target_compile_definitions(python_module PRIVATE TEMPER_VERSION="${PROJECT_VERSION}")
target_link_options(python_module PRIVATE "LINKER:--exclude-libs,ALL")

# The package is assembled here, so that PYTHONPATH can name this directory.
set(package "${CMAKE_CURRENT_BINARY_DIR}/temper")
set_target_properties(python_module PROPERTIES OUTPUT_NAME _core
                                               LIBRARY_OUTPUT_DIRECTORY "${package}")
file(GLOB sources CONFIGURE_DEPENDS temper/*.py temper/*.pyi temper/py.typed)
foreach(source ${sources})
  cmake_path(GET source FILENAME name)
  configure_file("${source}" "${package}/${name}" COPYONLY)
endforeach()
configure_file(../adapters/protocol.py "${package}/_protocol.py" COPYONLY)

if(SKBUILD)
  install(DIRECTORY "${package}" DESTINATION . COMPONENT wheel PATTERN __pycache__ EXCLUDE)
  install(PROGRAMS $<TARGET_FILE:temper> DESTINATION "${SKBUILD_SCRIPTS_DIR}" COMPONENT wheel)
  install(DIRECTORY ../adapters ../regression/cases DESTINATION "${SKBUILD_DATA_DIR}/share/temper"
          USE_SOURCE_PERMISSIONS COMPONENT wheel
          PATTERN "*_test.py" EXCLUDE PATTERN __pycache__ EXCLUDE)
  get_target_property(xgrammar_library Temper::xgrammar IMPORTED_LOCATION)
  cmake_path(GET xgrammar_library PARENT_PATH xgrammar_directory)
  install(FILES "${xgrammar_directory}/LICENSE" "${xgrammar_directory}/NOTICE"
          DESTINATION "${SKBUILD_METADATA_DIR}/licenses/xgrammar" COMPONENT wheel)
endif()
