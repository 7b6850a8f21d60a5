temper_library(triage COLD PUBLIC temper_case PRIVATE PkgConfig::PCRE2 TEST temper_check)
