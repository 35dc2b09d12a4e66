sluice_layer(checkpoint
  SOURCES
    binding.cpp bound_checkpoint.cpp checkpoint.cpp config.cpp config_writer.cpp file.cpp fingerprint.cpp
    json.cpp layout.cpp
    publications.cpp random_bytes.cpp rope_config.cpp safetensors.cpp tensor_table.cpp writer.cpp
    formats/affine.cpp formats/bf16.cpp formats/exl3.cpp formats/f16.cpp formats/format.cpp formats/fp8.cpp
    formats/modelopt.cpp formats/mxfp4.cpp formats/mxfp8.cpp formats/nvfp4.cpp
    synthetic.cpp synthetic_chat.cpp synthetic_files.cpp synthetic_weights.cpp
  USES base
  PRIVATE deps::json)
