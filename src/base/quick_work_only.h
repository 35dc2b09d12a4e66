#pragma once

#include <exception>

namespace sluice {

// What is thrown in place of work that could take seconds.
class SlowWork : public std::exception {
 public:
  enum class Kind { kGrammar, kMedia };

  explicit SlowWork(Kind kind) : kind_(kind) {}
  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

// While one exists, this thread gets SlowWork rather than compile a grammar, fetch a URL or decode a video. A thread
// that many requests depend on can then hand such a request to another.
class QuickWorkOnly {
 public:
  QuickWorkOnly() { in_force() = true; }
  ~QuickWorkOnly() { in_force() = false; }
  QuickWorkOnly(const QuickWorkOnly&) = delete;
  QuickWorkOnly& operator=(const QuickWorkOnly&) = delete;

  static void refuse(SlowWork::Kind kind) {
    if (in_force()) throw SlowWork(kind);
  }

 private:
  static bool& in_force() {
    thread_local bool value = false;
    return value;
  }
};

}  // namespace sluice
