find_package(Boost 1.81 REQUIRED GLOBAL)
find_library(XXHASH_LIBRARY xxhash REQUIRED)

temper_library(graph PUBLIC temper_base PRIVATE Boost::headers ${XXHASH_LIBRARY})
