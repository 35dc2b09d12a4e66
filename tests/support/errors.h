#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <vector>

namespace sluice {

// Succeeds if `action` throws an Error whose message holds every one of `fragments`:
//   EXPECT_TRUE(fails_with([&] { open_checkpoint(folder); }, {"config.json", "hidden_size"}));
testing::AssertionResult fails_with(const std::function<void()>& action, const std::vector<std::string>& fragments);

}  // namespace sluice
