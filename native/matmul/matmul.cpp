#include "matmul/matmul.h"

#include "matmul/arithmetic.h"

namespace unspool {
namespace {

// The tokens of one pass over the weights. Their activations should stay in the L2 cache, but each pass unpacks the
// weights again.
constexpr size_t PASS_BYTES = 320 << 10;
constexpr int SHORTEST_PASS = 96, LONGEST_PASS = 256;
// Each thread gets a task once there is the least for each. More tasks even out the load, but break the streams.
constexpr int64_t LEAST_WEIGHTS_IN_TASK = 16 << 10, WEIGHTS_IN_TASK = 80 << 10;

int pass_length(const Kernel& kernel, int blocks, int64_t tokens) {
    int64_t fit = std::clamp<int64_t>(PASS_BYTES / (kernel.input_bytes * blocks), SHORTEST_PASS, LONGEST_PASS);
    // These weights cost more to read again than activations do to fetch from the L3 cache.
    if (&kernel == kernels[NATIVE_BF16] || &kernel == kernels[BF16]) fit = LONGEST_PASS;
    return int(round_up(divide_up(tokens, divide_up(tokens, fit)), kernel.group));
}

// Part `part` of `parts` of a matrix's rows, without any tokens yet.
Product rows_of(const Tensor* weights, int64_t matrix, int64_t part, int64_t parts) {
    int blocks = int(weights->ne[0] / BLOCK);
    return {weights->row<char>(0, matrix), weights->nb[1], weights->ne[1], int(part), int(parts), blocks};
}

int64_t parts_for(const Plan& plan, const Tensor* weights, int64_t tokens) {
    int64_t work = weights->ne[0] * weights->ne[1] * divide_up(tokens, 4);
    int64_t enough = std::max(work / WEIGHTS_IN_TASK, std::min<int64_t>(work / LEAST_WEIGHTS_IN_TASK, plan.threads));
    return plan.tasks_for(divide_up(weights->ne[1], PANEL_ROWS), enough);
}

}  // namespace

const Kernel* Matmul::kernel_for(const Tensor* node) const {
    const Tensor *weights = node->src[0], *x = node->src[1];
    bool plain = !weights->extra && weights->nb[0] <= weights->nb[1] && weights->ne[3] == 1;
    bool whole_blocks = weights->ne[0] > 0 && weights->ne[0] % BLOCK == 0;
    if (!plain || !whole_blocks || !x->has_float_rows() || !node->has_float_rows()) return nullptr;
#if defined(__AVX512F__) && __GNUC__ >= 11
    // It has been timed on AMD's cores alone.
    if (weights->type_number == BF16 && __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16")) {
        return kernels[NATIVE_BF16];
    }
#endif
    return kernels[is_precise && weights->type_number == Q8_0 ? PRECISE_Q8_0 : uint8_t(weights->type_number)];
}

const Matmul::Planned& Matmul::add_planned(const Tensor* node, int64_t parts, int threads) {
    Planned* before = planned_.empty() ? nullptr : &planned_.back();
    Planned& added = planned_.emplace_back(Planned{node, parts, std::min<int64_t>(parts, threads)});
    if (before) before->next = &added;
    return added;
}

// Where a thread's share of one of its matrices begins. Null if it has none.
const char* Matmul::Planned::start(int64_t matrix, int64_t thread) const {
    if (thread >= owners) return nullptr;
    Product product = rows_of(node->src[0], matrix, 0, parts);
    return product.weights + product.first_row(parts * thread / owners) * product.stride;
}

// Memory would stand idle while a product's first rows are awaited, so the product before it asks for them. Which
// experts come next is known only between products that have the same routing.
const char* Matmul::after(const Planned& product, size_t expert, int64_t part) const {
    int64_t thread = part * product.owners / product.parts;
    if (part + 1 < product.parts * (thread + 1) / product.owners) return nullptr;
    bool has_experts = product.node->op() == Op::Experts;
    if (has_experts && expert + 1 < experts_.size()) return product.start(experts_[expert + 1].number, thread);
    const Planned* next = product.next;
    if (!next || next->node->op() != Op::Experts) return next ? next->start(0, thread) : nullptr;
    return has_experts && next->node->src[2] == product.node->src[2] ? next->start(experts_[0].number, thread)
                                                                     : nullptr;
}

void Matmul::notice(const Tensor* node) {
    if (converted_ && node->root() == converted_->root()) converted_ = nullptr;
}

bool Matmul::plan_dense(Plan& plan, const Tensor* node) {
    const Tensor *weights = node->src[0], *x = node->src[1];
    const Kernel* kernel = kernel_for(node);
    if (!kernel || weights->ne[2] != 1 || node->params[param::MATMUL_HINT]) return false;
    int64_t tokens = x->rows();
    int blocks = int(x->ne[0] / BLOCK), pass = pass_length(*kernel, blocks, tokens);
    size_t token_bytes = kernel->input_bytes * blocks;
    inputs_.reserve(round_up(tokens, kernel->group) * token_bytes);
    plan.reserve_scratch(Kernel::scratch_bytes(weights->nb[1], pass));
    if (x != converted_ || kernel->convert != converted_for_->convert) {
        plan.add_each(tokens, 2 * x->ne[0],
                      [=](int64_t t) { kernel->convert(x->flat_row(t), blocks, t, inputs_.data()); });
    }
    int64_t parts = parts_for(plan, weights, pass);
    const Planned* planned = &add_planned(node, parts, plan.threads);
    plan.add(divide_up(tokens, pass) * parts, [=](int task, char* scratch) {
        int64_t first = task / parts * pass;
        float* outputs[2 * LONGEST_PASS];
        Product product = rows_of(weights, 0, task % parts, parts);
        product.tokens = int(std::min<int64_t>(pass, tokens - first));
        product.inputs = inputs_.data() + first * token_bytes, product.outputs = outputs;
        if (tokens <= pass) product.next = after(*planned, 0, task);
        for (int t = 0; t < product.tokens; t++) outputs[t] = node->flat_row(first + t);
        kernel->multiply(product, scratch);
    });
    converted_ = x, converted_for_ = kernel;
    return true;
}

// Weights are [depth, rows, expert], activations [depth, 1 or choice, token], ids [choice, token], and the result
// [rows, choice, token].
bool Matmul::plan_experts(Plan& plan, const Tensor* node) {
    const Tensor *weights = node->src[0], *x = node->src[1];
    const Kernel* kernel = kernel_for(node);
    if (!kernel || node->src[3]) return false;
    int64_t choices = node->ne[1] * node->ne[2], most_experts = std::min(choices, weights->ne[2]);
    size_t slots = choices + most_experts * (kernel->group - 1);
    int blocks = int(x->ne[0] / BLOCK);
    size_t token_bytes = kernel->input_bytes * blocks;
    converted_ = nullptr;
    inputs_.reserve(slots * token_bytes);
    plan.reserve_scratch(Kernel::scratch_bytes(weights->nb[1], 2 * LONGEST_PASS));
    experts_.reserve(most_experts), next_slots_.reserve(weights->ne[2]), sources_.reserve(slots),
        outputs_.reserve(slots);

    plan.add(1, [=](int, char*) { route(node, kernel->group); });
    plan.add_each(slots, x->ne[0], [=](size_t slot) {
        if (slot < sources_.size() && sources_[slot]) kernel->convert(sources_[slot], blocks, slot, inputs_.data());
    });
    // A thread's share is some rows of every expert, so it is even however the tokens are routed. Its parts of one
    // expert are consecutive tasks, so that each goes on with what the last has prefetched.
    int64_t parts = std::min<int64_t>(parts_for(plan, weights, 1), 4 * plan.threads);
    int64_t in_a_row = parts % plan.threads ? 1 : parts / plan.threads;
    const Planned* planned = &add_planned(node, parts, plan.threads);
    plan.add(parts * most_experts, [=](int task, char* scratch) {
        size_t index = task / in_a_row % most_experts;
        if (index >= experts_.size()) return;
        const Expert& expert = experts_[index];
        int64_t part = task / in_a_row / most_experts * in_a_row + task % in_a_row;
        Product product = rows_of(weights, expert.number, part, parts);
        product.next = after(*planned, index, part);
        for (int first = 0, pass = pass_length(*kernel, blocks, expert.tokens); first < expert.tokens; first += pass) {
            product.tokens = std::min(pass, expert.tokens - first);
            product.inputs = inputs_.data() + (expert.first_slot + first) * token_bytes;
            product.outputs = &outputs_[expert.first_slot + first];
            kernel->multiply(product, scratch);
        }
    });
    return true;
}

// Sorts the tokens' choices by expert. An id that names none, such as -1, gives zeros.
void Matmul::route(const Tensor* node, int group) {
    const Tensor *x = node->src[1], *ids = node->src[2];
    int64_t count = node->src[0]->ne[2], slots = 0;
    auto for_each_choice = [&](auto visit) {
        for (int64_t token = 0; token < node->ne[2]; token++) {
            for (int64_t choice = 0; choice < node->ne[1]; choice++) {
                int32_t id = load<int32_t>(ids->row<char>(token) + choice * ids->nb[0]);
                float* output = node->row(choice, token);
                if (id >= 0 && id < count) {
                    visit(next_slots_[id]++, x->row(choice % x->ne[1], token), output);
                } else {
                    std::fill_n(output, node->ne[0], 0.f);
                }
            }
        }
    };
    next_slots_.assign(count, 0);
    for_each_choice([](int64_t, const float*, float*) {});
    experts_.clear();
    for (int64_t number = 0; number < count; number++) {
        int tokens = int(std::exchange(next_slots_[number], slots));
        if (tokens) experts_.push_back({number, slots, tokens});
        slots += round_up(tokens, group);
    }
    sources_.assign(slots, nullptr), outputs_.resize(slots);
    for_each_choice(
        [&](int64_t slot, const float* source, float* output) { sources_[slot] = source, outputs_[slot] = output; });
}

}  // namespace unspool
