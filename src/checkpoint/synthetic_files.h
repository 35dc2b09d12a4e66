#pragma once

#include "checkpoint/synthetic.h"
#include "checkpoint/writer.h"

namespace sluice {

// config.json, generation_config.json, tokenizer.json and chat_template.jinja: the given ones, checked against each
// other, and generated ones for the rest.
TextFiles make_text_files(const SyntheticSpec& spec);

}  // namespace sluice
