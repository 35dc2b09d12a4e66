#pragma once

#include "bench/report.h"
#include "checkpoint/checkpoint.h"

namespace sluice::bench {

// If a prompt or a turn read experts from the checkpoint's files, gives its rate of reading, and measures the disk's
// own for about a second: direct reads of the same files, with nothing done to the bytes.
void add_disk_rates(const checkpoint::Checkpoint& checkpoint, BenchReport& report);

}  // namespace sluice::bench
