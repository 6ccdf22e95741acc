// The causal convolution's forward pass, for every NVIDIA GPU. The equations, the terms and the bits are those of
// conv/common_kernels.py, and the arguments those of conv/forward_kernel.py.
//
// A thread walks VECTOR channels along a segment of one row, and asks for each turn's tokens a turn early. It keeps up
// with memory only if enough loads are in flight, so they stay packed, which leaves registers for more threads.
#include "common/dtypes.cuh"
#include "ptx/memory.cuh"
#include "ptx/warp.cuh"

constexpr int WIDTH = 4;
constexpr float LOG2_E = 1.4426950408889634f;
static_assert(VECTOR == 4 && 32 % STEPS == 0, "a token's channels are two packed pairs, and a lane has a token's age");

struct Channels { float of[VECTOR]; };

DEVICE Channels widen(uint2 packed) {
  const float2 low = unpack(packed.x), high = unpack(packed.y);
  return {{low.x, low.y, high.x, high.y}};
}

DEVICE uint2 narrow(const Channels& c) { return {pack(c.of[0], c.of[1]), pack(c.of[2], c.of[3])}; }

struct Filter {
  Channels taps[WIDTH], bias;  // by lag

  DEVICE Filter(const void* weight, const void* biases, int flags, int width, int first) {
    const DtypeCode dtype = dtype_code(flags, WEIGHT_DTYPE);
    const bool in_vectors = width == WIDTH && u64(weight) % 16 == 0;
    if (in_vectors && dtype == FP32) {
      UNROLL for (int c = 0; c < VECTOR; ++c) {
        const float4 w = __ldg(static_cast<const float4*>(weight) + first + c);
        taps[3].of[c] = w.x, taps[2].of[c] = w.y, taps[1].of[c] = w.z, taps[0].of[c] = w.w;
      }
    } else if (in_vectors) {
      UNROLL for (int c = 0; c < VECTOR; ++c) {
        const uint2 w = __ldg(static_cast<const uint2*>(weight) + first + c);
        const float2 older = unpack(w.x, dtype == BFLOAT16), newer = unpack(w.y, dtype == BFLOAT16);
        taps[3].of[c] = older.x, taps[2].of[c] = older.y, taps[1].of[c] = newer.x, taps[0].of[c] = newer.y;
      }
    } else {
      UNROLL for (int i = 0; i < WIDTH * VECTOR; ++i) {
        const int lag = i / VECTOR, c = i % VECTOR;
        taps[lag].of[c] = LazyLoad(weight, dtype, i64(first + c) * width + max(width - 1 - lag, 0)).value();
      }
    }
    // Adding 0 turns -0 into 0.
    UNROLL for (int c = 0; c < VECTOR; ++c)
      bias.of[c] = __fadd_rn(LazyLoad(biases, dtype_code(flags, BIAS_DTYPE), first + c).value(), 0.f);
  }

  // `terms` is how many of the window's tokens belong to the newest one's sequence. Padding has none.
  DEVICE Channels apply(const Channels (&window)[WIDTH], int terms, bool silu) const {
    Channels out;
    UNROLL for (int c = 0; c < VECTOR; ++c) {
      float pre = terms ? bias.of[c] : 0.f;
      UNROLL for (int lag = WIDTH - 1; lag >= 0; --lag)
        if (lag < terms) pre = fmaf(taps[lag].of[c], window[lag].of[c], pre);
      const float root = rsqrt_fast(1.f + exp2_fast(pre * -LOG2_E));
      out.of[c] = silu ? pre * (root * root) : pre;
    }
    return out;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) ssd_conv_forward_cuda(
    const u16* x, i64 x_row, i64 x_token, i64 x_channel, u16* out, u16* final,
    const void* initial, i64 initial_row, i64 initial_token, i64 initial_channel, const int* ages,
    const void* weight, const void* bias, int dim, int length, int width, int flags,
    int dilation, int segment, int segments) {
  const u32 blocks = (u32(dim) + THREADS * VECTOR - 1) / (THREADS * VECTOR), part = blockIdx.x / blocks;
  const u32 index = dilation == 1 ? part : part / u32(dilation), row = index / u32(segments);
  const int first = (index - row * segments) * segment * dilation + (part - index * dilation);
  const int count = min(dilation == 1 ? length - first : (length - first + dilation - 1) / dilation, segment);
  const int own = ((blockIdx.x - part * blocks) * THREADS + threadIdx.x) * VECTOR, halo = (width - 1) * dilation;
  // Threads beyond the last channel repeat it and store nothing, since every lane serves its warp's ages.
  const int channel = min(own, dim - VECTOR);
  const bool live = own < dim, silu = flags & SILU;

  const u16* const tokens = x + row * x_row + channel;
  const auto read = [](const u16* at) { return __ldg(reinterpret_cast<const uint2*>(at)); };
  const auto of_state = [&](int token) {
    Channels state;
    UNROLL for (int c = 0; c < VECTOR; ++c) {
      const i64 at = row * initial_row + (token + halo) * initial_token + (channel + c) * initial_channel;
      state.of[c] = LazyLoad(initial, dtype_code(flags, STATE_DTYPE), at).value();
    }
    return state;
  };
  if (ages) ages += i64(row) * length;
  if (final && first < dilation && live) {
    const int kept = ages ? ages[length - 1] + 1 : halo;
    _Pragma("unroll 1") for (int place = first; place < halo; place += dilation) {
      const int token = length - halo + place;
      const Channels value = token < 0 ? of_state(token) : widen(read(tokens + token * x_token));
      *reinterpret_cast<uint2*>(final + (i64(row) * halo + place) * dim + channel) =
          halo - place <= kept ? narrow(value) : uint2{};
    }
  }
  if (count <= 0) return;

  const i64 x_step = dilation * x_token, out_step = i64(dilation) * dim;
  const u16* from = tokens + first * x_token;
  u16* to = out + (i64(row) * length + first) * dim + channel;
  uint2 behind[WIDTH - 1] = {}, coming[STEPS] = {};
  int coming_age = halo;  // of the turn's token lane % STEPS
  UNROLL for (int lag = 1; lag < WIDTH; ++lag)
    if (first >= i64(lag) * dilation) behind[lag - 1] = read(from - lag * x_step);
  const auto request = [&](int turn) {
    UNROLL for (int step = 0; step < STEPS; ++step, from += x_step)
      if (turn + step < count) coming[step] = read(from);
    if (ages) coming_age = __ldg(ages + first + min(turn + lane_index() % STEPS, count - 1) * dilation);
  };
  request(0);
  const Filter filter(weight, bias, flags, width, channel);
  Channels window[WIDTH];
  UNROLL for (int lag = 1; lag < WIDTH; ++lag)
    window[lag - 1] = initial && lag < width && first < lag * dilation ? of_state(first - lag * dilation)
                                                                       : widen(behind[lag - 1]);

  _Pragma("unroll 1") for (int turn = 0; turn < count; turn += STEPS) {
    uint2 present[STEPS];
    UNROLL for (int step = 0; step < STEPS; ++step) present[step] = coming[step];
    int terms = coming_age >= 0;
    UNROLL for (int lag = 1; lag < WIDTH; ++lag) terms += coming_age >= i64(lag) * dilation;
    request(turn + STEPS);
    const auto walk = [&](bool plain) {
      UNROLL for (int step = 0; step < STEPS; ++step, to += out_step) {
        UNROLL for (int lag = WIDTH - 1; lag > 0; --lag) window[lag] = window[lag - 1];
        window[0] = widen(present[step]);
        const Channels result = filter.apply(window, plain ? WIDTH : __shfl_sync(~0u, terms, step), plain || silu);
        st_global_v2_if(to, narrow(result), live && turn + step < count);
      }
    };
    if (__all_sync(~0u, silu && terms == WIDTH)) walk(true);
    else walk(false);
  }
}
