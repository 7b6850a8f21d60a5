# Imports the XGrammar library that ci/xgrammar builds, as Temper::xgrammar.

file(STRINGS "${CMAKE_CURRENT_LIST_DIR}/../ci/xgrammar-requirement.txt" requirement)
string(REGEX MATCH "[0-9.]+" xgrammar_version "${requirement}")
set(user_cache "$ENV{XDG_CACHE_HOME}")
if(NOT user_cache)
  set(user_cache "$ENV{HOME}/.cache")
endif()
set(TEMPER_XGRAMMAR_PREFIX "" CACHE PATH "XGrammar's build, if it is not in the user's cache")
set(xgrammar_prefix "${TEMPER_XGRAMMAR_PREFIX}")
if(NOT xgrammar_prefix)
  set(xgrammar_prefix "${user_cache}/temper/xgrammar-${xgrammar_version}-${CMAKE_SYSTEM_PROCESSOR}")
endif()

# A cross build may consist of targets that do not link it.
if(NOT EXISTS "${xgrammar_prefix}/libxgrammar.a" AND NOT CMAKE_CROSSCOMPILING)
  message(FATAL_ERROR "XGrammar is not in ${xgrammar_prefix}. To build it, run "
                      "${PROJECT_SOURCE_DIR}/ci/install build")
endif()
add_library(Temper::xgrammar STATIC IMPORTED GLOBAL)
set_target_properties(Temper::xgrammar PROPERTIES
  IMPORTED_LOCATION "${xgrammar_prefix}/libxgrammar.a")
