#pragma once

// What has not been run on a kind of GPU proves itself on the user's machine, with a tiny model of random weights.
// Start-up runs the tests that concern it, and `sluice doctor` runs them all. The drafters' operations are left out,
// since a wrong draft is rejected and costs only time.

#include "checkpoint/checkpoint.h"
#include "checkpoint/schema/publications.h"
#include "engine/self_test/checked_backend.h"

namespace sluice::engine {

struct SelfTestCase {
  checkpoint::CheckpointFormat format = checkpoint::CheckpointFormat::kRelease;
  ops::CacheFormat cache_format = ops::CacheFormat::kBf16;
  bool full_attention = false;  // in the first layer, as in M3
  int prompt_tokens = 400;      // enough for the indexer to have a choice
  bool adapted = false;         // the longer of its two sequences has a LoRA adapter on every module
};

// The case whose kernels are most like those that this model runs.
SelfTestCase self_test_like(const checkpoint::Checkpoint& checkpoint, ops::CacheFormat cache_format);

// Each is empty if the back end lacks the case's formats.
// Compares every operation with the CPU's. `eager` was opened with BackendOptions::eager.
std::vector<SelfTestResult> test_operations(ops::Backend& eager, const SelfTestCase& one, int threads);
// Whether `backend` gives `reference`'s bits with everything resident, with experts offloaded, and in a low-VRAM plan.
std::vector<SelfTestResult> test_placements(ops::Backend& backend, ops::Backend& reference, const SelfTestCase& one);

// Throws an Error that names the first few faults, if there are any.
void refuse_faults(const ops::Backend& backend, std::span<const SelfTestResult> results);

}  // namespace sluice::engine
