// In low-precision AdamW, each thread updates one pack.
// Half a warp covers one block of 8-bit moments, and finds its amax together.
#include "kernels/cuda/pack.cuh"

enum { GROUP = MOMENT_BLOCK / PACK, CODES = 256 };
static_assert((int)CODES == BLOCK, "each thread decodes one code for all");

// A RawPack is loaded but not decoded. Decoding waits for the load, so it comes after all loads have started.
struct RawPack {
    Format format = FORMAT_FP32;
    Pack bits = {}; // fp32 values, or 16-bit codes in the first half

    MEMBER RawPack(const void *array, Format f, int64_t at, int n) {
        if (!array) return;
        if (is_16_bit(f) && n == PACK && is_aligned(array, 16)) {
            const uint4 codes = ((const uint4 *)array)[at / PACK];
            memcpy(bits.v, &codes, sizeof codes);
            format = f;
        } else {
            bits = load_pack(array, f, at, n);
        }
    }

    MEMBER Pack decode() const {
        uint4 codes;
        memcpy(&codes, bits.v, sizeof codes);
        return is_16_bit(format) ? decode_pack(format, codes) : bits;
    }
};

// `shares` has each code's value in a block whose amax is 1.
DEVICE Pack load_coded(const void *array, int64_t at, int n, const float (&shares)[CODES]) {
    Pack pack = {};
    if (n == 0) return pack;
    const MomentBlock &block = ((const MomentBlock *)array)[at / MOMENT_BLOCK];
    const uint32_t *words = (const uint32_t *)&block.codes[at % MOMENT_BLOCK];
    EACH_IN_PACK(i) {
        const float share = shares[words[i / 4] >> i % 4 * 8 & 0xFF];
        pack.v[i] = share == 0 ? 0 : share * block.amax;
    }
    return pack;
}

// The whole warp must call this together.
DEVICE void store_coded(void *array, int64_t at, int n, Pack pack, bool is_signed, uint64_t key) {
    uint32_t bits = 0, words[PACK / 4] = {};
    EACH_IN_PACK(i) {
        if (i >= n) pack.v[i] = 0;
        bits = Max()(bits, magnitude_bits(pack.v[i]));
    }
    const float amax = float_from_bits(reduce<GROUP>(bits, Max()));
    __syncwarp(); // only a fence: all lanes have read the old amax
    if (n == 0) return;
    EACH_IN_PACK(i) {
        const float dither = moment_dither(key, (uint32_t)at + i, is_signed);
        words[i / 4] |= (uint32_t)moment_encode(pack.v[i], amax, is_signed, dither) << i % 4 * 8;
    }
    MomentBlock &block = ((MomentBlock *)array)[at / MOMENT_BLOCK];
    uint32_t *to = (uint32_t *)&block.codes[at % MOMENT_BLOCK];
    to[0] = words[0], to[1] = words[1];
    if (at % MOMENT_BLOCK == 0) block.amax = amax;
}

struct State {
    Pack weights, m, v, compensation;
};

// The two masks have a bit for each element.
template <Format WEIGHTS, Format ARITHMETIC>
DEVICE void update_pack(State &s, const Pack &gradients, AdamStep step, uint8_t no_decay, uint8_t muon,
                        OptimizerKind kind, uint64_t key, uint32_t at) {
    kind.weights = WEIGHTS, kind.arithmetic = ARITHMETIC;
    EACH_IN_PACK(i) {
        AdamElement e = {s.weights.v[i], s.m.v[i], s.v.v[i], s.compensation.v[i]};
        low_precision_adam_update(&e, gradients.v[i], adam_step_of(step, {&no_decay, &muon}, i), &kind,
                                  random_word(key, at + i));
        s.weights.v[i] = e.weight, s.m.v[i] = e.m, s.v.v[i] = e.v, s.compensation.v[i] = e.compensation;
    }
}

template <Format WEIGHTS> KERNEL(BLOCK, 2) update(LowPrecisionAdamW op) {
    if (op.step->record.skipped) return;
    const AdamStep step = op.step->adam;
    const uint64_t key = random_key(op.key, (uint64_t)op.step->updates);
    const OptimizerKind kind = op.kind;
    __shared__ float m_shares[CODES], v_shares[CODES];
    if (kind.coded_moments) {
        m_shares[threadIdx.x] = moment_decode((uint8_t)threadIdx.x, 1, true);
        v_shares[threadIdx.x] = moment_decode((uint8_t)threadIdx.x, 1, false);
        __syncthreads();
    }
    // The bound keeps a warp together for its shuffles.
    for (int64_t at = grid_index() * PACK; at < round_up(op.count, WARP * PACK); at += grid_size() * PACK) {
        const int n = pack_length(at, op.count);
        const RawPack gradients(op.gradients, FORMAT_FP32, at, n), weights(op.weights, WEIGHTS, at, n),
            compensation(op.compensation, WEIGHTS, at, n),
            m(kind.coded_moments ? nullptr : op.m, kind.moments, at, n),
            v(kind.coded_moments ? nullptr : op.v, kind.moments, at, n);
        const uint8_t no_decay = op.groups.no_decay && n ? op.groups.no_decay[at / 8] : 0,
                      muon = op.groups.muon && n ? op.groups.muon[at / 8] : 0;
        State s;
        s.m = kind.coded_moments ? load_coded(op.m, at, n, m_shares) : m.decode();
        s.v = kind.coded_moments ? load_coded(op.v, at, n, v_shares) : v.decode();
        s.weights = weights.decode(), s.compensation = compensation.decode();

        const Pack g = gradients.decode();
        if (kind.arithmetic == FORMAT_FP32)
            update_pack<WEIGHTS, FORMAT_FP32>(s, g, step, no_decay, muon, kind, key, (uint32_t)at);
        else if (kind.arithmetic == FORMAT_BF16)
            update_pack<WEIGHTS, FORMAT_BF16>(s, g, step, no_decay, muon, kind, key, (uint32_t)at);
        else
            update_pack<WEIGHTS, FORMAT_FP16>(s, g, step, no_decay, muon, kind, key, (uint32_t)at);

        store_pack(op.weights, WEIGHTS, at, n, s.weights);
        if (op.compensation) store_pack(op.compensation, WEIGHTS, at, n, s.compensation);
        if (kind.coded_moments) {
            store_coded(op.m, at, n, s.m, true, key);
            store_coded(op.v, at, n, s.v, false, key);
        } else {
            // Ruling out the other formats keeps the software rounding out of this kernel.
            const Format f = is_16_bit(kind.moments) ? kind.moments : FORMAT_FP32;
            store_pack(op.m, f, at, n, s.m);
            store_pack(op.v, f, at, n, s.v);
        }
    }
}

void gpu_low_precision_adamw(Backend *backend, const LowPrecisionAdamW *op) {
    Gpu *gpu = as_gpu(backend);
    const OptimizerKind &kind = op->kind;
    const int64_t weights = op->count * format_bytes(kind.weights) * (op->compensation ? 2 : 1),
                  moment = kind.coded_moments
                               ? ceil_div(op->count, MOMENT_BLOCK) * (int64_t)sizeof(MomentBlock)
                               : op->count * format_bytes(kind.moments);
    const auto kernel = kind.weights == FORMAT_BF16   ? update<FORMAT_BF16>
                        : kind.weights == FORMAT_FP16 ? update<FORMAT_FP16>
                                                      : update<FORMAT_FP32>;
    launch(gpu, {"low-precision AdamW", op->count * (int64_t)sizeof(float) + 2 * (weights + 2 * moment)},
           kernel, grid_for(gpu, op->count, BLOCK * PACK), *op);
}
