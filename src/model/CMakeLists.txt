sluice_layer(model SOURCES decoder.cpp head.cpp loader.cpp model.cpp pass.cpp weights.cpp
  USES base checkpoint device ops memory experts)
