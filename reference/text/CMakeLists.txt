temper_library(reference_text PUBLIC temper_base PRIVATE PkgConfig::UTF8PROC)
