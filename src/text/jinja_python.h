#pragma once

// The parts of Python's Jinja where llama.cpp's engine would give another prompt.

#include <jinja/runtime.h>

#include <cstdint>

namespace sluice {

// Numbers that print as in Python. The engine's own keep six digits, and stop at the largest signed integer.
jinja::value python_number(double number);
jinja::value python_number(uint64_t number);

// Points the program's `tojson`, `string`, `default` and `trim` filters, and its `split` calls, at versions that follow
// Python. The engine has no way to register a filter, so this edits the syntax tree.
void use_python_functions(jinja::program& program);

}  // namespace sluice
