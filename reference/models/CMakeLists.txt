temper_library(reference_models PUBLIC temper_formats PRIVATE temper_reference Eigen3::Eigen)
