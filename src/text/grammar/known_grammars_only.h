#pragma once

#include <exception>

namespace sluice {

// While one exists, this thread gets only grammars that are compiled already, and NewGrammar in place of a wait for any
// other. A thread that many requests depend on can then hand such a request to another.
class KnownGrammarsOnly {
 public:
  KnownGrammarsOnly() { in_force() = true; }
  ~KnownGrammarsOnly() { in_force() = false; }
  KnownGrammarsOnly(const KnownGrammarsOnly&) = delete;
  KnownGrammarsOnly& operator=(const KnownGrammarsOnly&) = delete;

  static bool& in_force() {
    thread_local bool value = false;
    return value;
  }
};

class NewGrammar : public std::exception {};

}  // namespace sluice
