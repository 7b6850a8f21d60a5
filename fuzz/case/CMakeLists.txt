temper_library(case PUBLIC temper_formats temper_graph temper_reference temper_reference_text temper_rig
  PRIVATE temper_text)
