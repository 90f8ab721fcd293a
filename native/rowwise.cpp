#include "rowwise.h"

#include <cmath>

namespace unspool {
namespace {

// out = combine(a, b), for rows of any length. `out` may be either of them.
template <class Combine>
INLINE void map(int64_t length, float* out, const float* a, const float* b, Combine combine) {
    int64_t i = 0;
    for (; i + LANES <= length; i += LANES) store(out + i, combine(load(a + i), load(b + i)));
    if (int64_t left = length - i) {
        Floats last = combine(load_some(a + i, left), load_some(b + i, left));
        std::memcpy(out + i, &last, left * sizeof(float));
    }
}

// The second operand's rows repeat along any axis where it has fewer.
template <class Combine>
bool plan_binary(Plan& plan, const Tensor* node, Combine combine) {
    const Tensor *a = node->src[0], *b = node->src[1];
    if (!node->has_float_rows() || !a->has_float_rows() || !b->has_float_rows() || b->ne[0] != a->ne[0]) return false;
    plan.add_each(node->rows(), node->ne[0], [=](int64_t i) {
        int64_t i1 = i % a->ne[1], i2 = i / a->ne[1] % a->ne[2], i3 = i / a->ne[1] / a->ne[2];
        const float* repeated = b->row(i1 % b->ne[1], i2 % b->ne[2], i3 % b->ne[3]);
        map(node->ne[0], node->row(i1, i2, i3), a->row(i1, i2, i3), repeated, combine);
    });
    return true;
}

bool plan_rms_norm(Plan& plan, const Tensor* node) {
    if (!node->has_float_rows() || !node->src[0]->has_float_rows()) return false;
    plan.add_each(node->rows(), node->ne[0], [=](int64_t row) {
        const float* x = node->src[0]->flat_row(row);
        int64_t length = node->ne[0], i = 0;
        Floats squares{};
        for (; i + LANES <= length; i += LANES) squares = fma(load(x + i), load(x + i), squares);
        if (i < length) squares += load_some(x + i, length - i) * load_some(x + i, length - i);
        float factor = 1 / std::sqrt(sum_of(squares) / float(length) + node->real_param(param::NORM_EPSILON));
        map(length, node->flat_row(row), x, x, [=](Floats value, Floats) { return value * factor; });
    });
    return true;
}

// The gate and the value are two tensors, or the halves of one.
bool plan_swiglu(Plan& plan, const Tensor* node) {
    const Tensor *gate = node->src[0], *value = node->src[1] ? node->src[1] : gate;
    if (node->params[param::GLU_KIND] != SWIGLU) return false;
    if (!node->has_float_rows() || !gate->has_float_rows() || !value->has_float_rows()) return false;
    int64_t half = node->src[1] ? 0 : node->ne[0], gate_at = node->params[param::GLU_SWAPPED] ? half : 0;
    plan.add_each(node->rows(), 2 * node->ne[0], [=](int64_t i) {
        map(node->ne[0], node->flat_row(i), gate->flat_row(i) + gate_at, value->flat_row(i) + half - gate_at,
            [](Floats g, Floats v) { return g * sigmoid(g) * v; });
    });
    return true;
}

// Whether `indices` is an input that lists rows of the matrix `table`. Stock ggml reports one that is out of range.
template <class Index>
bool lists_rows(const Tensor* indices, const Tensor* table) {
    if (!indices->is_input() || indices->rows() != 1 || table->rows() != table->ne[1]) return false;
    const Index* first = indices->row<Index>(0);
    return std::all_of(first, first + indices->ne[0], [=](Index i) { return i >= 0 && i < table->ne[1]; });
}

bool plan_get_rows(Plan& plan, const Tensor* node) {
    const Tensor *table = node->src[0], *indices = node->src[1];
    if (!node->has_float_rows() || !table->has_float_rows() || !lists_rows<int32_t>(indices, table)) return false;
    plan.add_each(node->ne[1], node->ne[0], [=](int64_t i) {
        std::memcpy(node->row(i), table->row(indices->row<int32_t>(0)[i]), node->ne[0] * sizeof(float));
    });
    return true;
}

// Writes keys or values into an F16 KV cache.
bool plan_set_rows(Plan& plan, const Tensor* node) {
    const Tensor *from = node->src[0], *indices = node->src[1];
    if (node->type() != Type::F16 || !from->has_float_rows() || node->ne[0] % LANES) return false;
    if (indices->type() != Type::I64 || !lists_rows<int64_t>(indices, node)) return false;
    plan.add_each(from->ne[1], from->ne[0], [=](int64_t i) {
        uint16_t* to = node->row<uint16_t>(indices->row<int64_t>(0)[i]);
        const float* x = from->row(i);
        for (int64_t j = 0, length = node->ne[0]; j < length; j += LANES) store_halves(to + j, load(x + j));
    });
    return true;
}

}  // namespace

bool plan_rowwise(Plan& plan, const Tensor* node) {
    switch (node->op()) {
        case Op::Add:
            return plan_binary(plan, node, [](Floats a, Floats b) { return a + b; });
        case Op::Mul:
            return plan_binary(plan, node, [](Floats a, Floats b) { return a * b; });
        case Op::RmsNorm:
            return plan_rms_norm(plan, node);
        case Op::Glu:
            return plan_swiglu(plan, node);
        case Op::GetRows:
            return plan_get_rows(plan, node);
        case Op::SetRows:
            return plan_set_rows(plan, node);
        default:
            return false;
    }
}

}  // namespace unspool
