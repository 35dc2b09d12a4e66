sluice_layer(api
  SOURCES answer.cpp chat.cpp completions.cpp errors.cpp field.cpp generation.cpp lookups.cpp openai_conversation.cpp
          openai_format.cpp openai_request.cpp unsupported.cpp
  USES base checkpoint text engine
  PUBLIC deps::json)
