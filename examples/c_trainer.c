// A network that learns sin(3x). It owns all its memory, and knows its optimizer only as a function pointer.
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { HIDDEN = 32, BATCH = 64, SIZE = 3 * HIDDEN };
enum { W1 = 0, W2 = HIDDEN, BIAS = 2 * HIDDEN };  // Each tensor starts here in the arena.

#ifdef BFLOAT16
typedef uint16_t real;

static float widen(real value) {
    uint32_t bits = (uint32_t)value << 16;
    float wide;
    memcpy(&wide, &bits, sizeof wide);
    return wide;
}

static real narrow(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (bits + 0x8000) >> 16;
}
#else
typedef float real;
static float widen(real value) { return value; }
static real narrow(float value) { return value; }
#endif

typedef struct {
    real weights[SIZE], grads[SIZE];
    float exp_avg[SIZE], exp_avg_sq[SIZE];
} Arena;

// A step returns one of these. FAILED must be 0, which is what a Numba cfunc returns when it raises.
enum { FAILED, APPLIED, SKIPPED };

// Only the first `decayed` weights get weight decay.
typedef int (*Step)(real *weights, real *grads, float *exp_avg, float *exp_avg_sq, int64_t size,
                    int64_t decayed, int64_t step, double lr);

static float backward(Arena *arena) {
    float grads[SIZE] = {0}, hidden[HIDDEN], loss = 0;
    const real *w = arena->weights;
    for (int sample = 0; sample < BATCH; sample++) {
        float x = 2.0f * sample / BATCH - 1, error = -sinf(3 * x);
        for (int k = 0; k < HIDDEN; k++) {
            hidden[k] = tanhf(widen(w[W1 + k]) * x + widen(w[BIAS + k]));
            error += widen(w[W2 + k]) * hidden[k];
        }
        for (int k = 0; k < HIDDEN; k++) {
            float inner = error * widen(w[W2 + k]) * (1 - hidden[k] * hidden[k]);
            grads[W1 + k] += inner * x, grads[W2 + k] += error * hidden[k], grads[BIAS + k] += inner;
        }
        loss += error * error / BATCH;
    }
    for (int k = 0; k < SIZE; k++) arena->grads[k] = narrow(2 * grads[k] / BATCH);
    return loss;
}

// Returns 0, or 1 as soon as a step fails.
int train(Step step, int64_t batches, double peak_lr, float *losses) {
    Arena arena = {0};
    srand(1);
    for (int k = 0; k < SIZE; k++) arena.weights[k] = narrow((float)rand() / RAND_MAX - 0.5f);
    int64_t applied = 0;
    for (int64_t batch = 0; batch < batches; batch++) {
        losses[batch] = backward(&arena);
        double lr = peak_lr * (batches - batch) / batches;
        int status = step(arena.weights, arena.grads, arena.exp_avg, arena.exp_avg_sq, SIZE, BIAS,
                          applied + 1, lr);
        if (status == APPLIED) applied++;
        else if (status != SKIPPED) return 1;
    }
    return 0;
}
