# A directory includes only those before it.
foreach(directory case trace verify check generate targets reduce libfuzzer triage campaign)
  add_subdirectory(${directory})
endforeach()
