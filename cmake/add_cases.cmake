# temper_add_cases(DIRECTORY [PREFIX name] [ARGS flags of `temper replay`...])
#
# Adds a ctest test named PREFIX/PATH for each *.json file under DIRECTORY. Of a finding's directory,
# only the reduced case is added. A test is skipped if its case names GPUs that the machine does not
# have. Any other case in which nothing could be checked fails.
function(temper_add_cases directory)
  cmake_parse_arguments(PARSE_ARGV 1 given "" PREFIX ARGS)
  if(NOT given_PREFIX)
    set(given_PREFIX temper)
  endif()
  cmake_path(ABSOLUTE_PATH directory NORMALIZE)
  set(extension ".[jJ][sS][oO][nN]")
  file(GLOB_RECURSE cases FOLLOW_SYMLINKS CONFIGURE_DEPENDS RELATIVE "${directory}"
       "${directory}/*${extension}")
  list(FILTER cases EXCLUDE REGEX "/original\\.json$")
  if(NOT cases)
    message(FATAL_ERROR "temper_add_cases: there is no case file in ${directory}")
  endif()
  file(GLOB_RECURSE misnamed FOLLOW_SYMLINKS "${directory}/*${extension}.*")
  foreach(path IN LISTS misnamed)
    message(WARNING "temper_add_cases: ignored ${path}, whose name does not end in .json")
  endforeach()
  foreach(case IN LISTS cases)
    add_test(NAME "${given_PREFIX}/${case}"
             COMMAND Temper::temper replay --absent-gpu-status 77 ${given_ARGS} "${directory}/${case}")
    set_tests_properties("${given_PREFIX}/${case}" PROPERTIES SKIP_RETURN_CODE 77)
  endforeach()
endfunction()
