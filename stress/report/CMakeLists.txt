temper_library(report COLD PUBLIC temper_campaign PRIVATE PkgConfig::UTF8PROC)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page.css)
file(READ page.css style)
file(CONFIGURE OUTPUT page_style.cc CONTENT [[
namespace temper::stress {
const char* get_page_style() { return R"css(@style@)css"; }
}  // namespace temper::stress
]] @ONLY)
target_sources(temper_report PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/page_style.cc")
