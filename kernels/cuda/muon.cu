// Muon needs these element-wise kernels beside the matmuls.
#include "kernels/cuda/pack.cuh"

template <MuonStage STAGE> KERNEL(BLOCK) muon(MuonMatrix op) {
    for (int64_t i = grid_index(); i < op.count; i += grid_size()) muon_element(&op, STAGE, i);
}

void gpu_muon(Backend *backend, const MuonMatrix *op, MuonStage stage) {
    Gpu *gpu = as_gpu(backend);
    const Grid grid = grid_for(gpu, op->count);
    const int64_t wide = op->count * (int64_t)sizeof(float), x = op->count * format_bytes(op->format);
    const int64_t momentum = op->count * (op->kind.coded_moments ? 1 : format_bytes(op->kind.moments)),
                  weights = op->count * format_bytes(op->kind.weights) * (op->compensation ? 2 : 1);
    if (stage == MUON_DIRECTION)
        launch(gpu, {"Muon's direction", 2 * wide + momentum}, muon<MUON_DIRECTION>, grid, *op);
    if (stage == MUON_NORMALIZE) launch(gpu, {"Muon's norm", wide + x}, muon<MUON_NORMALIZE>, grid, *op);
    if (stage == MUON_UPDATE) launch(gpu, {"Muon's update", x + 2 * weights}, muon<MUON_UPDATE>, grid, *op);
}

KERNEL(BLOCK) combine(Tensor out, float a, Tensor x, float b, Tensor y) {
    const int64_t count = out.rows * out.cols;
    for (int64_t at = grid_index() * PACK; at < count; at += grid_size() * PACK) {
        const int n = pack_length(at, count);
        Pack sum = load_pack(x, at, n) * a;
        const Pack other = load_pack(y, at, n) * b;
        EACH_IN_PACK(i) sum.v[i] += other.v[i];
        store_pack(out.data, out.cast.format, at, n, sum);
    }
}

void gpu_combine(Backend *backend, const Tensor *out, float a, const Tensor *x, float b, const Tensor *y) {
    Gpu *gpu = as_gpu(backend);
    launch(gpu, {"combine", tensor_bytes(out) + tensor_bytes(x) + tensor_bytes(y)}, combine,
           grid_for(gpu, out->rows * out->cols, BLOCK * PACK), *out, a, *x, b, *y);
}
