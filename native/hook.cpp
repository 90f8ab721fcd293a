// The way into an unmodified ggml, and the functions that Python calls to set it up.
//
// ggml's CPU backend asks each "extra buffer type" whether it wants a node before it runs that node itself. Ours holds
// no buffers. It takes only nodes of graphs that are started while a session is entered on the starting thread.
#include <vector>

#include "export.h"
#include "session.h"

namespace unspool {
namespace {

thread_local Session* entered = nullptr;

struct Hook : ExtraBufferType, TensorTraits {
    bool supports(void*, const Tensor*) override { return false; }
    TensorTraits* traits(const Tensor*) override { return this; }

    bool work_size(int threads, Tensor* node, size_t&) override {
        Session::release(node);
        return entered && entered->plan(node, threads);
    }
    bool compute(ComputeParams* params, Tensor* node) override {
        if (params->thread == 0 && entered) entered->end_graph();
        return Session::run(node, params->thread, params->threads);
    }
};

}  // namespace

EXPORT size_t unspool_tensor_size() { return sizeof(Tensor); }
EXPORT int unspool_covers_weights(int type_number) { return Kernel::of(type_number) != nullptr; }

// `list` is ggml's list of extra buffer types. Returns false if ggml lacks an op or a type that the kernels know.
EXPORT bool unspool_install(std::vector<BufferType*>* list, void* device, const char* (*op_name)(int),
                            const char* (*type_name)(int)) {
    if (!resolve_names(ops_by_number, OP_NAMES, op_name) || !resolve_names(types_by_number, TYPE_NAMES, type_name)) {
        return false;
    }
    // The hook goes first, so that it sees every node. Nothing here is ever freed: another thread may be reading the
    // old list, and ggml may outlive this library's statics.
    auto* longer = new std::vector<BufferType*>{new BufferType{{}, device, new Hook}};
    longer->insert(longer->end(), list->begin(), list->end());
    list->swap(*longer);
    return true;
}

EXPORT Session* unspool_new_session() { return new Session; }
EXPORT void unspool_free_session(Session* session) { delete session; }
EXPORT int64_t unspool_nodes_taken(const Session* session) { return session->taken; }

// Graphs that this thread starts from now on use `session`, or stock ggml if it is null.
EXPORT void unspool_enter(Session* session, const char* stop) {
    entered = session;
    if (session) session->stop = stop, session->end_graph();
}

}  // namespace unspool
