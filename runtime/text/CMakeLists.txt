find_package(Boost 1.81 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET GLOBAL libpcre2-8)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET GLOBAL libutf8proc)

temper_library(text
  PUBLIC temper_formats
  PRIVATE Boost::headers PkgConfig::PCRE2 PkgConfig::UTF8PROC)

# A prompt is rendered in microseconds, so the interpreters are built for a quick build.
file(GLOB interpreters CONFIGURE_DEPENDS go_template.cc go/*.cc grammar/*.cc jinja/*.cc output/*.cc)
target_sources(temper_text PRIVATE ${interpreters})
set_source_files_properties(${interpreters} PROPERTIES COMPILE_OPTIONS -O1)
