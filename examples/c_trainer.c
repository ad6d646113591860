// A network that learns sin(3x). It owns all its memory, and knows its optimizer only as a function pointer.
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { HIDDEN = 32, BATCH = 64, SIZE = 3 * HIDDEN };
enum { W1 = 0, W2 = HIDDEN, BIAS = 2 * HIDDEN };  // Each tensor starts here in the arena.

typedef uint16_t bfloat16;
typedef struct {
    bfloat16 weights[SIZE], grads[SIZE];
    float exp_avg[SIZE], exp_avg_sq[SIZE];
} Arena;

// Only the first `decayed` weights get weight decay. It returns the gradient's norm.
typedef double (*Step)(bfloat16 *weights, bfloat16 *grads, float *exp_avg, float *exp_avg_sq, int64_t size,
                       int64_t decayed, int64_t step, double lr);

static float widen(bfloat16 value) {
    uint32_t bits = (uint32_t)value << 16;
    float wide;
    memcpy(&wide, &bits, sizeof wide);
    return wide;
}

static bfloat16 narrow(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (bits + 0x8000) >> 16;
}

static float backward(Arena *arena) {
    float grads[SIZE] = {0}, hidden[HIDDEN], loss = 0;
    const bfloat16 *w = arena->weights;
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

void train(Step step, int64_t steps, float *losses) {
    Arena arena = {0};
    for (int k = 0; k < SIZE; k++) arena.weights[k] = narrow((float)rand() / RAND_MAX - 0.5f);
    for (int64_t t = 0; t < steps; t++) {
        losses[t] = backward(&arena);
        double lr = 0.05 * (steps - t) / steps;
        step(arena.weights, arena.grads, arena.exp_avg, arena.exp_avg_sq, SIZE, BIAS, t + 1, lr);
    }
}
