sluice_layer(server
  SOURCES exchange.cpp gzip.cpp http_server.cpp router.cpp
  USES base api
  PRIVATE deps::boost deps::zlib)
