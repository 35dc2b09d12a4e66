target_sources(sluice_ops PRIVATE no_cuda.cpp)
