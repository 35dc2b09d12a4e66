sluice_layer(cli
  SOURCES bench.cpp bench_limits.cpp bench_report.cpp bench_runs.cpp check.cpp convert.cpp engine_flags.cpp
    bench_vision.cpp
    progress_bar.cpp serve.cpp serve_flags.cpp stop_signal.cpp synth.cpp
  USES base net checkpoint media text experts engine api server
  PUBLIC deps::cli11)

add_executable(sluice main.cpp)
target_compile_definitions(sluice PRIVATE SLUICE_VERSION="${PROJECT_VERSION}")
target_link_libraries(sluice PRIVATE sluice_cli)
sluice_warnings(sluice)
