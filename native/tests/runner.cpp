// Runs one graph on the kernels, with neither ggml nor Python, so that the tests in tests/kernels can also check a
// build under sanitizers or an emulator. tests/kernels/support.py describes what it reads and writes.
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <thread>

#include "session.h"

using namespace unspool;

namespace {

void read_into(void* to, size_t bytes) {
    if (bytes && std::fread(to, bytes, 1, stdin) != 1) std::abort();
}

uint64_t read_number() {
    uint64_t number;
    read_into(&number, sizeof number);
    return number;
}

// Allocated by itself, so that the address sanitizer sees any access past its end.
std::vector<char> read_bytes() {
    std::vector<char> bytes(read_number());
    read_into(bytes.data(), bytes.size());
    return bytes;
}

template <class Table, class Known>
void read_names(Table& table, const Known& known) {
    std::vector<std::vector<char>> names(read_number());
    for (auto& name : names) name = read_bytes();
    if (!resolve_names(table, known, [&](int number) { return names.at(number).data(); })) std::abort();
}

}  // namespace

int main() {
    int threads = int(read_number());
    read_names(ops_by_number, OP_NAMES);
    read_names(types_by_number, TYPE_NAMES);

    read_into(grids, sizeof grids);

    std::map<uint64_t, Tensor> tensors;  // by their addresses in the sender
    std::vector<std::vector<char>> memory(read_number());
    auto moved = [&](Tensor* old) { return old ? &tensors[uint64_t(old)] : nullptr; };
    for (auto& own : memory) {
        Tensor& tensor = tensors[read_number()];
        read_into(&tensor, sizeof tensor);
        own = read_bytes();
        for (Tensor*& source : tensor.src) source = moved(source);
        tensor.view_src = moved(tensor.view_src);
        tensor.data = tensor.view_src ? tensor.view_src->data + tensor.view_offset : own.data();
    }

    reads_many_streams = !reads_many_streams;  // the installed build tests this CPU's own way
    Session session;
    session.matmul.is_precise = read_number();
    for (uint64_t left = read_number(); left; left--) {
        const Tensor* keys = &tensors.at(read_number());
        session.attention.add_keys(keys, {tensors.at(read_number()).row<int32_t>(0)});
    }
    std::vector<Tensor*> nodes(read_number());
    for (Tensor*& node : nodes) session.plan(node = &tensors.at(read_number()), threads);
    for (Tensor* node : nodes) {
        if (!(node->flags & FLAG_COMPUTE)) continue;
        std::vector<std::thread> pool;
        for (int i = 0; i < threads; i++) pool.emplace_back([=] { Session::run(node, i, threads); });
        for (auto& thread : pool) thread.join();
    }

    std::fwrite(&session.taken, sizeof session.taken, 1, stdout);
    for (auto& own : memory) {
        if (!own.empty()) std::fwrite(own.data(), 1, own.size(), stdout);
    }
}
