// The default sampling chain and the draw, in one pass over the logits. The NumPy stages in unspool.sampling are the
// reference: this follows their arithmetic, and their way of breaking ties.
#include <algorithm>
#include <cmath>
#include <vector>

#include "export.h"
#include "simd/simd.h"

namespace unspool {

struct Chain {
    int64_t top_k;
    double top_p, min_p, temperature;  // off at 1, 0 and 1
    const int64_t* excluded;           // rising
    int64_t excluded_count;
};

namespace {

struct Candidate {
    float logit;
    int32_t token;
    bool operator<(const Candidate& other) const {  // likelier, or equal with a lower id
        return logit > other.logit || (logit == other.logit && token < other.token);
    }
};

// The `top_k` likeliest tokens that are not masked, best first. Empty if a logit is NaN or infinity.
std::vector<Candidate> likeliest(const float* logits, int32_t size, const Chain& chain) {
    constexpr int STRIDE = 64;
    size_t k = chain.top_k;
    std::vector<Candidate> kept;
    kept.reserve(2 * k + STRIDE);
    float floor = -INFINITY;
    auto trim = [&] {
        std::nth_element(kept.begin(), kept.begin() + (k - 1), kept.end());
        kept.resize(k);
        floor = kept.back().logit;
    };
    for (int32_t first = 0; first < size; first += STRIDE) {
        if (first + STRIDE <= size) {  // nearly always, none of these beats the floor
            Ints beaten = splat(-1);
            UNROLL for (int i = 0; i < STRIDE; i += LANES) beaten &= load(logits + first + i) <= floor;
            if (max_of(beaten) < 0) continue;
        }
        for (int32_t token = first; token < std::min(first + STRIDE, size); token++) {
            if (logits[token] <= floor) continue;
            if (!(logits[token] < INFINITY)) return {};
            if (!std::binary_search(chain.excluded, chain.excluded + chain.excluded_count, token)) {
                kept.push_back({logits[token], token});
            }
        }
        if (kept.size() >= 2 * k) trim();
    }
    if (kept.size() > k) trim();
    std::sort(kept.begin(), kept.end());
    return kept;
}

void keep_top_p(std::vector<Candidate>& kept, double p) {
    std::vector<double> masses;
    masses.reserve(kept.size());
    double mass = 0;
    for (Candidate candidate : kept) masses.push_back(mass += std::exp(candidate.logit - kept[0].logit));
    size_t count = std::lower_bound(masses.begin(), masses.end(), p * mass) - masses.begin() + 1;
    kept.resize(std::min(count, kept.size()));
}

// SplitMix64, without its last step.
constexpr uint64_t GOLDEN = 0x9E3779B97F4A7C15;
uint64_t scramble(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    return (bits ^ bits >> 27) * 0x94D049BB133111EB;
}

uint64_t hash_into(uint64_t state, uint64_t number) {
    state = scramble(state + (number + 1) * GOLDEN);
    return state ^ state >> 31;
}

double gumbel_noise(uint64_t key, int32_t token) {
    return -std::log(-std::log((double(scramble(token * GOLDEN + key) >> 11) + 0.5) * (0x1p-53 - 0x1p-106)));
}

}  // namespace

// Returns the token, or -1 if the logits are not finite or none is left.
EXPORT int32_t unspool_sample(const float* logits, int32_t size, const Chain* chain, uint64_t seed, uint64_t position) {
    std::vector<Candidate> kept = likeliest(logits, size, *chain);
    if (kept.empty()) return -1;
    if (chain->temperature < 1e-20) return kept[0].token;
    if (chain->top_p < 1) keep_top_p(kept, chain->top_p);
    float best = kept[0].logit, floor = chain->min_p > 0 ? float(best + std::log(chain->min_p)) : -INFINITY;
    uint64_t key = hash_into(hash_into(0, seed), position);
    std::pair<double, int32_t> winner{-INFINITY, -1};
    for (auto [logit, token] : kept) {
        if (logit < floor) break;
        winner = std::max(winner, {(logit - best) / float(chain->temperature) + gumbel_noise(key, token), token});
    }
    return winner.second;
}

}  // namespace unspool
