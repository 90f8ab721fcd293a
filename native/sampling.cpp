// The usual sampling stages and the draw, for all rows of a step in one call. The NumPy stages in unspool.sampling are
// the reference: this follows their arithmetic, and their way of breaking ties. sampling/fused.py mirrors the structs.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <system_error>
#include <thread>
#include <vector>

#include "export.h"
#include "simd/simd.h"

namespace unspool {

// A stage that changes the logits of a few tokens.
struct Edit {
    enum : int64_t { ADD, REPETITION, FREQUENCY, PRESENCE } kind;
    const int64_t* tokens;  // to ADD to, all distinct
    const float* amounts;
    int64_t count;
    double penalty;  // the other kinds count the last `last_n` tokens, or those of the reply
    int64_t last_n, counts_prompt;
    const int8_t* spared;  // by token, above 0 if it is never penalised; or null
};

struct Row {
    const float* logits;     // of all `size` tokens, or
    int64_t num_candidates;  // if this is not 0, so many of `Candidate`
    int64_t size;
    const Edit* edits;
    int64_t num_edits;
    int64_t top_k;                     // off at 0
    double top_p, min_p, temperature;  // off at 1, 0 and 1
    const int32_t *prompt, *reply;     // the end of the former, and all of the latter
    int64_t prompt_length, position;
    const char* mask;  // a grammar's, with a bit for each token; or null. That of `end` counts for all of `ends`.
    const int64_t* ends;
    int64_t num_ends, end;
    uint64_t seed;
    int64_t token;  // the result, or -1 if the logits are not finite or none is left
};

namespace {

constexpr int WORD = 64;  // tokens, in a word of a mask

struct Candidate {
    float logit;
    int32_t token;
    bool operator<(const Candidate& other) const {  // likelier, or equal with a lower id
        return logit > other.logit || (logit == other.logit && token < other.token);
    }
};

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

// Gumbel-max among the candidates that it is offered.
class Draw {
  public:
    Draw(const Row& row, float best)
        : key_(hash_into(hash_into(0, row.seed), row.position)), best_(best), temperature_(row.temperature) {}

    INLINE void offer(Candidate candidate) {
        uint64_t bits = scramble(candidate.token * GOLDEN + key_);
        float score = (candidate.logit - best_) / temperature_;
        // Bits that start with n ones give less noise than (n + 1) log 2, which spares nearly all their logarithms.
        if (score + (__builtin_clzll(~bits | 1) + 2) * 0.7f < total_) return;
        double total = score - std::log(-std::log((double(bits >> 11) + 0.5) * (0x1p-53 - 0x1p-106)));
        if (total > total_) total_ = total, winner = candidate;
    }

    Candidate winner{-INFINITY, -1};

  private:
    uint64_t key_;
    float best_, temperature_;
    double total_ = -INFINITY;
};

float floor_of(const Row& row, float best) { return row.min_p > 0 ? float(best + std::log(row.min_p)) : -INFINITY; }

// A bit for each of a word's logits that is above `bar`, or NaN.
INLINE uint64_t not_at_most(const float* logits, float bar) {
    Unsigned lane_bits, halves[2] = {};
    UNROLL for (int lane = 0; lane < LANES; lane++) lane_bits[lane] = 1u << lane;
    UNROLL for (int i = 0; i < WORD; i += LANES) halves[i / 32] |= ~(Unsigned)(load(logits + i) <= bar) & lane_bits
                                                                                                              << i % 32;
    return sum_of(halves[0]) | uint64_t(sum_of(halves[1])) << 32;
}

// One thread's working memory.
class Sampler {
  public:
    int32_t sample(const Row& row) {
        begin(row);
        for (int64_t i = 0; i < row.num_edits; i++) apply(row, row.edits[i]);
        for (Candidate one : edited_) places_[one.token] = 0;
        for (Candidate one : edited_) {
            if (!(one.logit < INFINITY)) return -1;
        }
        return row.top_k ? from_likeliest(row) : from_all(row);
    }

  private:
    std::vector<uint64_t> untouched_;  // a bit for each token that is allowed, and not in `edited_`
    std::vector<Candidate> edited_, kept_;
    std::vector<int32_t> places_, counts_;  // by token, one more than its index in `edited_`; and by that index
    std::vector<float> all_;

    bool is_untouched(int64_t token) const { return untouched_[token / WORD] >> token % WORD & 1; }
    void set_untouched(int64_t token, bool value) {
        uint64_t& word = untouched_[token / WORD];
        word = (word & ~(1ull << token % WORD)) | uint64_t(value) << token % WORD;
    }

    void begin(const Row& row) {
        untouched_.assign(divide_up(row.size, WORD), row.num_candidates ? 0 : ~0ull);
        places_.resize(std::max<size_t>(places_.size(), row.size));
        auto candidates = reinterpret_cast<const Candidate*>(row.logits);
        edited_.assign(candidates, candidates + row.num_candidates);
        for (int64_t i = 0; i < row.num_candidates; i++) places_[candidates[i].token] = i + 1;
        if (!row.mask) return;
        std::memcpy(untouched_.data(), row.mask, divide_up(row.size, 8));
        bool may_end = is_untouched(row.end);
        for (int64_t i = 0; i < row.num_ends; i++) set_untouched(row.ends[i], may_end);
    }

    // A token's index in `edited_`, or -1 if it is no candidate.
    int32_t place_of(const Row& row, int64_t token) {
        if (token < 0 || token >= row.size) return -1;
        if (is_untouched(token)) {
            set_untouched(token, false);
            edited_.push_back({row.logits[token], int32_t(token)});
            places_[token] = edited_.size();
        }
        return places_[token] - 1;
    }

    void apply(const Row& row, const Edit& edit) {
        if (edit.kind == Edit::ADD) {
            for (int64_t i = 0; i < edit.count; i++) {
                if (int32_t at = place_of(row, edit.tokens[i]); at >= 0) edited_[at].logit += edit.amounts[i];
            }
            return;
        }
        int64_t length = row.prompt_length + row.position;
        int64_t window = !edit.counts_prompt ? row.position : edit.last_n < 0 ? length : std::min(edit.last_n, length);
        counts_.assign(edited_.size() + window, 0);
        for (int64_t i = row.position - window; i < row.position; i++) {
            int32_t token = i < 0 ? row.prompt[row.prompt_length + i] : row.reply[i], at = place_of(row, token);
            if (at >= 0 && !(edit.spared && edit.spared[token] > 0)) counts_[at]++;
        }
        float penalty = edit.penalty;
        for (size_t at = 0; at < edited_.size(); at++) {
            float& logit = edited_[at].logit;
            if (!counts_[at]) continue;
            if (edit.kind == Edit::REPETITION) {
                logit = logit > 0 ? logit / penalty : logit * penalty;
            } else {
                logit -= edit.kind == Edit::PRESENCE ? penalty : float(edit.penalty * counts_[at]);
            }
        }
    }

    // Fills `kept_` with the `top_k` likeliest, best first. Returns false if a logit is NaN or infinity.
    bool find_likeliest(const Row& row) {
        size_t k = row.top_k;
        float floor = -INFINITY;
        auto trim = [&] {
            std::nth_element(kept_.begin(), kept_.begin() + (k - 1), kept_.end());
            kept_.resize(k);
            floor = kept_.back().logit;
        };
        kept_.clear();
        for (int32_t first = 0; first < (row.num_candidates ? 0 : row.size); first += WORD) {
            const float* logits = row.logits + first;
            uint64_t allowed = untouched_[first / WORD];
            int count = std::min<int64_t>(WORD, row.size - first);
            if (count == WORD) {  // nearly always, none of these beats the floor
                UNROLL for (int i = 0; i < 4; i++) prefetch(uintptr_t(logits) + 2048 + i * CACHE_LINE);
                Ints beaten = splat(-1);
                float bar = allowed ? floor : __FLT_MAX__;
                UNROLL for (int i = 0; i < WORD; i += LANES) beaten &= load(logits + i) <= bar;
                if (max_of(beaten) < 0) continue;
            }
            for (uint64_t left = count == WORD ? not_at_most(logits, floor) : (1ull << count) - 1; left;
                 left &= left - 1) {
                int i = __builtin_ctzll(left);
                if (logits[i] <= floor) continue;
                if (!(logits[i] < INFINITY)) return false;
                if (allowed >> i & 1) kept_.push_back({logits[i], first + i});
            }
            if (kept_.size() >= 2 * k) trim();
        }
        for (Candidate one : edited_) {
            if (one.logit >= floor && one.logit > -INFINITY) kept_.push_back(one);
        }
        if (kept_.size() > k) trim();
        std::sort(kept_.begin(), kept_.end());
        return !kept_.empty();
    }

    int32_t from_likeliest(const Row& row) {
        if (!find_likeliest(row)) return -1;
        if (kept_.size() == 1) return kept_[0].token;
        float best = kept_[0].logit, floor = floor_of(row, best);
        double total = 0, mass = 0;
        all_.clear();
        for (Candidate one : kept_) total += all_.emplace_back(std::exp(one.logit - best));
        Draw draw(row, best);
        for (size_t i = 0; i < kept_.size() && kept_[i].logit >= floor; i++) {
            draw.offer(kept_[i]);
            if (row.top_p < 1 && (mass += all_[i]) >= row.top_p * total) break;
        }
        return draw.winner.token;
    }

    // The weight of the tokens in `all_` that come before `limit`, beside 1 for the best.
    double mass_before(Candidate limit, float best) const {
        double mass = 0;
        Ints tokens;
        for (int lane = 0; lane < LANES; lane++) tokens[lane] = lane;
        for (size_t first = 0; first < all_.size(); first += WORD) {
            Floats sum{};
            UNROLL for (int i = 0; i < WORD; i += LANES, tokens += LANES) {
                Floats logits = load(&all_[first + i]);
                Ints counts = (logits > limit.logit) | ((logits == limit.logit) & (tokens < limit.token));
                sum += (Floats)((Ints)exp2((logits - best) * LOG2_E) & counts);
            }
            mass += sum_of(sum);
        }
        return mass;
    }

    // Nothing is sorted for top-p. A winner among all that is inside the nucleus has won there too. If it is outside,
    // so is all that comes after it, and the rest draw again.
    int32_t from_all(const Row& row) {
        all_.assign(row.logits, row.logits + row.size);
        all_.resize(round_up(row.size, WORD), -INFINITY);
        Ints finite = splat(-1);
        Floats highest = splat(-INFINITY);
        for (size_t i = 0; i < all_.size(); i += LANES) finite &= load(&all_[i]) < INFINITY;
        for (size_t word = 0; word < untouched_.size(); word++) {
            for (uint64_t out = ~untouched_[word]; out; out &= out - 1) {
                all_[word * WORD + __builtin_ctzll(out)] = -INFINITY;
            }
        }
        for (Candidate one : edited_) all_[one.token] = one.logit;
        for (size_t i = 0; i < all_.size(); i += LANES) highest = load(&all_[i]) > highest ? load(&all_[i]) : highest;
        float best = max_of(highest), floor = std::max(floor_of(row, best), -__FLT_MAX__);
        if (max_of(finite) == 0 || best == -INFINITY) return -1;
        Candidate limit{-INFINITY, 0};
        for (double wanted = row.top_p < 1 ? row.top_p * mass_before(limit, best) : 0;;) {
            Draw draw(row, best);
            for (int32_t token = 0; token < row.size; token++) {
                if (Candidate one{all_[token], token}; one.logit >= floor && one < limit) draw.offer(one);
            }
            double mass = row.top_p < 1 ? mass_before(draw.winner, best) : 0;
            if (mass == 0 || mass < wanted) return draw.winner.token;
            limit = draw.winner;
        }
    }
};

}  // namespace

EXPORT void unspool_sample(Row* const* rows, int32_t count, int32_t most_threads) {
    constexpr int64_t WORTH_A_THREAD = 1 << 20;  // logits, which take longer to read than a thread takes to start
    int64_t logits = 0;
    for (int32_t i = 0; i < count; i++) logits += rows[i]->num_candidates ? 0 : rows[i]->size;
    size_t threads = std::clamp<int64_t>(logits / WORTH_A_THREAD, 1, std::max(1, most_threads));
    thread_local std::vector<Sampler> samplers;  // the caller's, since the other threads last only for this call
    samplers.resize(std::max(samplers.size(), threads));
    std::atomic<int32_t> next = 0;
    auto work = [&](Sampler* sampler) {
        for (int32_t i; (i = next++) < count;) rows[i]->token = sampler->sample(*rows[i]);
    };
    std::vector<std::thread> others;
    try {
        for (size_t i = 1; i < threads; i++) others.emplace_back(work, &samplers[i]);
    } catch (const std::system_error&) {  // those that did start are enough
    }
    work(&samplers[0]);
    for (std::thread& other : others) other.join();
}

}  // namespace unspool
