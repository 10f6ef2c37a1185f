#include <algorithm>
#include <cmath>
#include <dtensor/llm/sampler.hpp>
#include <random>

namespace dtensor::llm {
namespace {

struct Candidate {
  Token token;
  /// In proportion to its probability.
  double weight;
};

bool is_likelier(const Candidate& a, const Candidate& b) {
  return a.weight > b.weight || (a.weight == b.weight && a.token < b.token);
}

double total_weight(const std::vector<Candidate>& candidates) {
  double total = 0;
  for (const Candidate& each : candidates) total += each.weight;
  return total;
}

Token likeliest_token(std::span<const float> logits) {
  std::size_t best = 0;
  float top = -INFINITY;
  for (std::size_t i = 0; i < logits.size() && !std::isnan(top); ++i) {
    if (!(logits[i] <= top)) top = logits[best = i];
  }
  if (!std::isfinite(top)) {
    throw Error("sampling: the highest logit is {}. The weights may be damaged, or a 16-bit cache too narrow.", top);
  }
  return static_cast<Token>(best);
}

/// The `most` likeliest tokens in that order, or for no limit all in their own, with their logits as weights.
std::vector<Candidate> candidates_of(std::span<const float> logits, std::int64_t most) {
  if (most == 0 || most > std::ssize(logits)) most = std::ssize(logits);
  std::vector<Candidate> kept(most);
  for (Token token = 0; token < most; ++token) kept[token] = {token, logits[token]};
  if (most == std::ssize(logits)) return kept;
  std::ranges::make_heap(kept, is_likelier);
  for (Token token = most; token < std::ssize(logits); ++token) {
    const Candidate next{token, logits[token]};
    if (!is_likelier(next, kept.front())) continue;
    std::ranges::pop_heap(kept, is_likelier);
    kept.back() = next;
    std::ranges::push_heap(kept, is_likelier);
  }
  std::ranges::sort_heap(kept, is_likelier);
  return kept;
}

/// Keeps the fewest of the likeliest that have `share` of the weight.
void keep_nucleus(std::vector<Candidate>& candidates, double share) {
  const double total = total_weight(candidates);
  // Those below this cannot together make up what is left out, so they need no sorting.
  const double least = (1 - share) * total / static_cast<double>(candidates.size());
  std::erase_if(candidates, [&](const Candidate& each) { return each.weight < std::min(least, 1.0); });
  std::ranges::sort(candidates, is_likelier);
  std::size_t kept = 0;
  for (double sum = 0; kept < candidates.size() && sum < share * total;) sum += candidates[kept++].weight;
  candidates.resize(kept);
}

}  // namespace

Sampler::Sampler(const SamplingOptions& options) : options_(options) {
  if (!std::isfinite(options.temperature) || options.temperature < 0) {
    throw Error("sampling: the temperature is {}, but must be finite and not negative.", options.temperature);
  }
  if (options.top_k < 0) throw Error("sampling: top_k is {}, but must be positive, or 0 for no limit.", options.top_k);
  if (!(options.top_p > 0 && options.top_p <= 1)) {
    throw Error("sampling: top_p is {}, but must be above 0 and at most 1.", options.top_p);
  }
}

Token Sampler::operator()(std::span<const float> logits) {
  const Token best = likeliest_token(logits);
  if (options_.temperature == 0) return best;

  std::vector<Candidate> candidates = candidates_of(logits, options_.top_k);
  for (Candidate& each : candidates) each.weight = std::exp((each.weight - logits[best]) / options_.temperature);
  if (options_.top_p < 1) keep_nucleus(candidates, options_.top_p);

  // The standard fixes what these two give, unlike its distributions.
  std::seed_seq seed{options_.seed, options_.seed >> 32U, draws_++};
  double left = static_cast<double>(std::mt19937_64(seed)() >> 11U) * 0x1p-53 * total_weight(candidates);
  for (const Candidate& each : candidates) {
    left -= each.weight;
    if (left < 0) return each.token;
  }
  return best;
}

}  // namespace dtensor::llm
