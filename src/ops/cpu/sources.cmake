sluice_glob(sources ops/cpu *.cpp)
target_sources(sluice_ops PRIVATE ${sources})
target_link_libraries(sluice_ops PRIVATE deps::highway)

# The kernels need their short loops unrolled to keep arrays in registers, and the others are left to the vectoriser.
list(FILTER sources INCLUDE REGEX "/(kernels|drafting|elementwise|expert_mlp|low_rank|matmul|prepare_heads)\\.cpp$")
set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS -O3)
