sluice_layer(text
  SOURCES
    bpe.cpp call_arguments.cpp call_parser.cpp chat_template.cpp jinja_python.cpp jinja_template.cpp json.cpp nfc.cpp
    reply_parser.cpp schema.cpp stop_pattern.cpp stop_strings.cpp tokenizer.cpp tokenizer_file.cpp utf8.cpp word_splitter.cpp
  USES base
  PUBLIC deps::json
  PRIVATE deps::jinja deps::pcre2 deps::utf8proc)
