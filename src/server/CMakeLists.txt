sluice_layer(server
  SOURCES body_budget.cpp exchange.cpp gzip.cpp http_server.cpp router.cpp
  USES base api
  PRIVATE deps::boost deps::zlib)
