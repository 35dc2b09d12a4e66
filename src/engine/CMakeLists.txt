sluice_layer(engine
  SOURCES engine.cpp guide.cpp mask_threads.cpp scheduler.cpp sequence.cpp start.cpp
  USES base checkpoint device ops memory model)
