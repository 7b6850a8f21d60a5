// The sections of the HTML report. Each function returns empty markup if it has no data.
#pragma once

#include "stress/report/markup.h"
#include "stress/report/report.h"

namespace temper::stress {

Markup render_findings_section(const Report& report);
Markup render_coverage_section(const Report& report);
Markup render_errors_section(const Report& report);
Markup render_progress_section(const Report& report);

// Returns the contents of page.css.
const char* get_page_style();

}  // namespace temper::stress
