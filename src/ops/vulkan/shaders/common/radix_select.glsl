// Finds where a ranking ends without sorting it, by a descent through the keys' bytes. A workgroup of kWorkgroupSize
// calls these together. The shader first defines key_at(index), which gives distinct ranking keys or 0 for none, and,
// if it defines WEIGHTED, weight_of(key).

const int kBuckets = 256;
const int kBucketRun = 16;

shared uint bucket_counts[kBuckets];
shared uint bucket_weights[2][kBuckets];  // the low and the high words, since Metal has no 64-bit atomic sum
shared uvec2 run_weights[kBuckets / kBucketRun];
shared uint last_bucket;
shared uvec2 weight_before_last;

uint64_t bucket_weight(int bucket, bool weighted) {
  if (!weighted) return uint64_t(bucket_counts[bucket]);
  return packUint2x32(uvec2(bucket_weights[0][bucket], bucket_weights[1][bucket]));
}

void add_to_bucket(uint bucket, uint64_t key, bool weighted) {
  atomicAdd(bucket_counts[bucket], 1u);
#ifdef WEIGHTED
  if (!weighted) return;
  const uvec2 weight = unpackUint2x32(weight_of(key));
  const uint carry = atomicAdd(bucket_weights[0][bucket], weight.x) > ~weight.x ? 1u : 0u;
  if (weight.y + carry != 0u) atomicAdd(bucket_weights[1][bucket], weight.y + carry);
#endif
}

// Of the `count` keys, those from `lowest` up are ranked, and a key is kept if those before it number, or weigh, less
// than `limit`. Returns the bound that exactly the kept keys reach.
uint64_t lowest_kept(int count, uint64_t lowest, bool weighted, uint64_t limit) {
  const int own = thread();
  uint64_t prefix = 0ul;
  uint64_t before = 0ul;
  for (int shift = 56; shift >= 0; shift -= 8) {
    barrier();
    bucket_counts[own] = 0u;
    bucket_weights[0][own] = 0u;
    bucket_weights[1][own] = 0u;
    if (own == 0) last_bucket = kBuckets - 1;
    barrier();
    for (int index = own; index < count; index += kWorkgroupSize) {
      const uint64_t key = key_at(index);
      const uint64_t bucket = (key ^ prefix) >> shift;
      if (bucket < kBuckets && key >= lowest) add_to_bucket(uint(bucket), key, weighted);
    }
    barrier();

    uint64_t above = 0ul;
    for (int bucket = own + 1; bucket % kBucketRun != 0; ++bucket) above += bucket_weight(bucket, weighted);
    if (own % kBucketRun == 0) run_weights[own / kBucketRun] = unpackUint2x32(above + bucket_weight(own, weighted));
    barrier();
    for (int run = own / kBucketRun + 1; run < kBuckets / kBucketRun; ++run) above += packUint2x32(run_weights[run]);
    if (bucket_counts[own] > 0u && before + above < limit) atomicMin(last_bucket, uint(own));
    barrier();
    const uint last = last_bucket;
    if (own == last) weight_before_last = unpackUint2x32(before + above);
    barrier();

    before = packUint2x32(weight_before_last);
    prefix |= uint64_t(last) << shift;
    if (bucket_counts[last] <= 1u || (!weighted && before + bucket_counts[last] <= limit)) break;
  }
  return max(prefix, lowest);
}

const int kMostBestKeys = 32;

shared uvec2 best_keys[kMostBestKeys];
shared uint best_key_count;
shared uvec2 few_keys[kWorkgroupSize];

// Leaves in best_keys, in no order, the `wanted` first of the keys from `lowest` up, or all if there are fewer.
void find_best_keys(int count, uint64_t lowest, int wanted) {
  // With a thread for each key, counting those before it takes one pass.
  if (count <= kWorkgroupSize) {
    const uint64_t key = thread() < count ? key_at(thread()) : 0ul;
    few_keys[thread()] = unpackUint2x32(key);
    barrier();
    int rank = 0;
    for (int other = 0; other < count; ++other) rank += int(packUint2x32(few_keys[other]) > key);
    if (rank < wanted && key >= lowest) best_keys[rank] = unpackUint2x32(key);
  } else {
    lowest = lowest_kept(count, lowest, false, uint64_t(wanted));
    if (thread() == 0) best_key_count = 0u;
    barrier();
    for (int index = thread(); index < count; index += kWorkgroupSize) {
      const uint64_t key = key_at(index);
      if (key >= lowest) best_keys[atomicAdd(best_key_count, 1u)] = unpackUint2x32(key);
    }
  }
  barrier();
}
