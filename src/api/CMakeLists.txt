sluice_layer(api
  SOURCES answer.cpp errors.cpp field.cpp fragments.cpp generation.cpp history.cpp ids.cpp jobs.cpp metrics.cpp
          reply_options.cpp schema_types.cpp
          chat.cpp chat_message.cpp completions.cpp lookups.cpp openai_conversation.cpp openai_format.cpp
          openai_request.cpp openai_thinking.cpp unsupported.cpp
  USES base checkpoint text engine
  PUBLIC deps::json)
