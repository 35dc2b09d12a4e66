sluice_layer(model SOURCES decoder.cpp head.cpp loader.cpp model.cpp pass.cpp row_reader.cpp weights.cpp
  USES base checkpoint device ops memory experts)
