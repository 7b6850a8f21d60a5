temper_library(schedule PUBLIC temper_graph PRIVATE Boost::headers TEST temper_rig)
