// The sampler's passes over a whole row of logits.

float largest_logit(const float* logits, int count) {
  const Floats lowest = hn::Set(kF32, std::numeric_limits<float>::lowest());
  Floats largest = lowest;
  auto finite = hn::IsFinite(lowest);
  for (int i = 0; i < count; i += kWidth) {
    const Floats values =
        hn::IfThenElse(hn::FirstN(kF32, std::min(kWidth, count - i)), hn::LoadU(kF32, logits + i), lowest);
    finite = hn::And(finite, hn::IsFinite(values));
    largest = hn::Max(largest, values);
  }
  // Adding zero hides which of the two zeros the lanes happened to give.
  return hn::AllTrue(kF32, finite) ? hn::ReduceMax(kF32, largest) + 0.0F : std::numeric_limits<float>::quiet_NaN();
}

void relative_probabilities(const float* logits, int count, float best, float temperature, float* out) {
  for (int i = 0; i < count; i += kWidth) {
    const Floats exponents = (hn::LoadU(kF32, logits + i) - hn::Set(kF32, best)) / hn::Set(kF32, temperature);
    hn::StoreU(exact_exp(kF32, exponents), kF32, out + i);
  }
}
