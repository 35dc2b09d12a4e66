add_executable(ops_bench ops_bench.cpp)
target_link_libraries(ops_bench PRIVATE sluice_ops)
sluice_warnings(ops_bench)
