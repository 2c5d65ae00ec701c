/* Predicts a character from the CONTEXT characters before it:
 *
 *     hidden      = tanh(sum over places of input[place][character there])
 *     probability = softmax(output * hidden + bias)
 *
 * Every sum runs in a fixed order, so a run repeats bit for bit, on a GPU too. */
#ifndef TRAIN_MODEL_H_
#define TRAIN_MODEL_H_

#include <math.h>

#include "device.h"

enum { CONTEXT = 6, WINDOW = CONTEXT + 1, HIDDEN = 64 };

/* Three views of one flat buffer, so that one call reduces all gradients. */
typedef struct {
    float* all;
    float* input;  /* [CONTEXT][symbols][HIDDEN] */
    float* output; /* [symbols][HIDDEN] */
    float* bias;   /* [symbols] */
} Layers;

typedef struct {
    int symbols;      /* different characters in the text */
    int weight_count;
    int buffer_count; /* floats in a flat buffer: the weights, the loss, and padding */
    Layers weights, gradients;
    float* velocity;
    float* loss; /* lies behind the gradients, so it is summed with them */

    int examples;           /* this rank's share of a batch */
    unsigned char* windows; /* [examples][WINDOW]: a context, then the character to predict */
    float* hidden;          /* [examples][HIDDEN] */
    float* hidden_error;    /* [examples][HIDDEN] */
    float* scores;          /* [examples][symbols] */
    float* score_error;     /* [examples][symbols] */
    float* losses;          /* [examples] */
} Model;

/* One more than asked: a rank's share is empty when there are more ranks than examples. */
static float* floats(int count) { return (float*)device_zeros((count + 1) * sizeof(float)); }

static Layers layers_create(int symbols, int buffer_count) {
    float* all = floats(buffer_count);
    float* output = all + CONTEXT * symbols * HIDDEN;
    Layers layers = {all, all, output, output + symbols * HIDDEN};
    return layers;
}

static Model model_create(int symbols, int examples) {
    Model m;
    m.symbols = symbols;
    m.weight_count = (CONTEXT + 1) * symbols * HIDDEN + symbols;
    /* An MSCCL file serves only counts that its chunks divide, and most divide 1024. */
    m.buffer_count = (m.weight_count / 1024 + 1) * 1024;
    m.weights = layers_create(symbols, m.buffer_count);
    m.gradients = layers_create(symbols, m.buffer_count);
    m.velocity = floats(m.weight_count);
    m.loss = m.gradients.all + m.weight_count;
    m.examples = examples;
    m.windows = (unsigned char*)device_zeros((examples + 1) * WINDOW);
    m.hidden = floats(examples * HIDDEN);
    m.hidden_error = floats(examples * HIDDEN);
    m.scores = floats(examples * symbols);
    m.score_error = floats(examples * symbols);
    m.losses = floats(examples);
    return m;
}

static void model_destroy(Model m) {
    void* buffers[] = {m.weights.all,  m.gradients.all, m.velocity,    m.windows, m.hidden,
                       m.hidden_error, m.scores,        m.score_error, m.losses};
    for (size_t i = 0; i < sizeof buffers / sizeof *buffers; i++) device_free(buffers[i]);
}

KERNEL activate_hidden(Model m) {
    FOR_EACH(i, m.examples * HIDDEN) {
        const unsigned char* context = m.windows + i / HIDDEN * WINDOW;
        float sum = 0;
        for (int place = 0; place < CONTEXT; place++)
            sum += m.weights.input[(place * m.symbols + context[place]) * HIDDEN + i % HIDDEN];
        m.hidden[i] = tanhf(sum);
    }
}

KERNEL score_symbols(Model m) {
    FOR_EACH(i, m.examples * m.symbols) {
        int example = i / m.symbols, symbol = i % m.symbols;
        float sum = m.weights.bias[symbol];
        for (int unit = 0; unit < HIDDEN; unit++)
            sum += m.weights.output[symbol * HIDDEN + unit] * m.hidden[example * HIDDEN + unit];
        m.scores[i] = sum;
    }
}

/* The cross-entropy of the softmax, and its derivative by each score. */
KERNEL measure_error(Model m) {
    FOR_EACH(example, m.examples) {
        const float* scores = m.scores + example * m.symbols;
        float* error = m.score_error + example * m.symbols;
        int truth = m.windows[example * WINDOW + CONTEXT];
        float highest = scores[0], total = 0;
        for (int s = 1; s < m.symbols; s++) highest = fmaxf(highest, scores[s]);
        for (int s = 0; s < m.symbols; s++) total += error[s] = expf(scores[s] - highest);
        for (int s = 0; s < m.symbols; s++) error[s] = error[s] / total - (s == truth);
        m.losses[example] = logf(total) + highest - scores[truth];
    }
}

KERNEL propagate_error(Model m) {
    FOR_EACH(i, m.examples * HIDDEN) {
        const float* error = m.score_error + i / HIDDEN * m.symbols;
        float sum = 0;
        for (int s = 0; s < m.symbols; s++)
            sum += error[s] * m.weights.output[s * HIDDEN + i % HIDDEN];
        m.hidden_error[i] = sum * (1 - m.hidden[i] * m.hidden[i]);
    }
}

KERNEL sum_over_examples(Model m) {
    FOR_EACH(i, CONTEXT * HIDDEN) {
        int place = i / HIDDEN, unit = i % HIDDEN;
        float* column = m.gradients.input + place * m.symbols * HIDDEN + unit;
        for (int s = 0; s < m.symbols; s++) column[s * HIDDEN] = 0;
        for (int e = 0; e < m.examples; e++)
            column[m.windows[e * WINDOW + place] * HIDDEN] += m.hidden_error[e * HIDDEN + unit];
    }
    FOR_EACH(i, m.symbols * HIDDEN) {
        float sum = 0;
        for (int e = 0; e < m.examples; e++)
            sum += m.score_error[e * m.symbols + i / HIDDEN] * m.hidden[e * HIDDEN + i % HIDDEN];
        m.gradients.output[i] = sum;
    }
    FOR_EACH(symbol, m.symbols) {
        float sum = 0;
        for (int e = 0; e < m.examples; e++) sum += m.score_error[e * m.symbols + symbol];
        m.gradients.bias[symbol] = sum;
    }
    FOR_EACH(once, 1) {
        float sum = 0;
        for (int e = 0; e < m.examples; e++) sum += m.losses[e];
        *m.loss = sum;
    }
}

/* Leaves the sums over this rank's examples in `gradients` and `loss`. */
static void compute_gradients(Model m) {
    RUN(activate_hidden, m);
    RUN(score_symbols, m);
    RUN(measure_error, m);
    RUN(propagate_error, m);
    RUN(sum_over_examples, m);
}

/* Gradient descent with momentum. */
KERNEL descend(Model m, float step_size) {
    FOR_EACH(i, m.weight_count) {
        float velocity = 0.9f * m.velocity[i] + m.gradients.all[i];
        /* Left to decay into subnormal numbers, it would slow a CPU down. */
        m.velocity[i] = fabsf(velocity) < 1e-20f ? 0 : velocity;
        m.weights.all[i] -= step_size * velocity;
    }
}

#endif
