if(TEMPER_TESTS)
  temper_add_cases(cases PREFIX regression/cases)
  add_test(NAME regression/short_campaign COMMAND temper fuzz --seed 1 --cases 1000 --jobs 1)
  add_test(NAME regression/defects_still_apply
           COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/defects/plant.py" --check)
  add_test(NAME regression/reports_are_covered
           COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/check_reports.py")
endif()
