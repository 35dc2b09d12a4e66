#pragma once

#include <cstdint>
#include <string>

#include "checkpoint/config.h"
#include "engine/generator.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace sluice {

// All that the APIs know of the model. It must outlive every Answer.
struct ServedModel {
  std::string name;
  const Tokenizer& tokenizer;
  const ChatTemplate& chat_template;
  Generator& generator;
  GenerationDefaults defaults;
  int64_t created = 0;  // seconds since 1970
};

}  // namespace sluice
