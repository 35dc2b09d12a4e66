#include "support/errors.h"

#include "base/error.h"

namespace sluice {

testing::AssertionResult fails_with(const std::function<void()>& action, const std::vector<std::string>& fragments) {
  try {
    action();
  } catch (const Error& error) {
    const std::string message = error.what();
    for (const std::string& fragment : fragments) {
      if (message.find(fragment) == std::string::npos) {
        return testing::AssertionFailure() << "\"" << fragment << "\" is not in the message: " << message;
      }
    }
    return testing::AssertionSuccess() << "it failed with: " << message;
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace sluice
