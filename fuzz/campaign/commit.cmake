# Writes the source of get_build_commit() to OUTPUT, unless that is already there.
execute_process(COMMAND git --no-optional-locks describe --always --dirty --abbrev=12 --exclude=*
                OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT commit)
  set(commit unknown)
endif()
file(CONFIGURE OUTPUT "${OUTPUT}" CONTENT [[
namespace temper::fuzz {
const char* get_build_commit() { return "@commit@"; }
}  // namespace temper::fuzz
]] @ONLY)
