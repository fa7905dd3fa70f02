/* The loss and gradient of the paper's decoder in float32, written out by hand.
 *
 * It has one head, learned positions, tied embeddings, and the norm before each sum. The compiler
 * is given WIDTH (a multiple of 16), LAYERS, VOCABULARY and MAX_LENGTH. A batch is taken a few whole
 * sentences at a time, so that their activations stay in the cache.
 */
#include <math.h>
#include <string.h>

#define LANES 16
#define ROUND_UP(n) (((n) + LANES - 1) / LANES * LANES)
#define HIDDEN (4 * WIDTH)
#define CLASSES ROUND_UP(VOCABULARY)
#define ROWS ROUND_UP(MAX_LENGTH)
#define EPSILON 1e-5f
#define ALIGNED __attribute__((aligned(64)))

/* The weights, in the order of `training.step.flatten`. A matrix is output × input. */
typedef struct { float weight[WIDTH * WIDTH], bias[WIDTH]; } Square;
typedef struct { float scale[WIDTH], shift[WIDTH]; } Norm;
typedef struct {
    Square query, key, value, out;
    Norm attention_norm;
    struct { float weight[HIDDEN * WIDTH], bias[HIDDEN]; } up;
    struct { float weight[WIDTH * HIDDEN], bias[WIDTH]; } down;
    Norm mlp_norm;
} Block;
typedef struct {
    float tokens[VOCABULARY][WIDTH], places[MAX_LENGTH][WIDTH];
    Block blocks[LAYERS];
    Norm final_norm;
} Model;

/* What the forward pass keeps for the backward one. */
typedef float Stream[ROWS * WIDTH];
typedef struct { Stream unit, out; float inverse_spread[ROWS]; } Normed;
typedef struct {
    Normed attention_in, mlp_in;
    Stream queries, keys, values, blend;
    float attention[ROWS * ROWS], hidden[ROWS * HIDDEN];
} Kept;

static Model model ALIGNED, gradient ALIGNED;
static Block turned[LAYERS] ALIGNED; /* the same matrices, input × output */
static float readout[CLASSES * WIDTH] ALIGNED, turned_readout[WIDTH * CLASSES] ALIGNED;
static float d_readout[CLASSES * WIDTH] ALIGNED;
static Kept kept[LAYERS] ALIGNED;

/* The sentences in hand. The rows that pad them to a multiple of LANES have no share of the loss. */
static int rows, inputs[ROWS], targets[ROWS], positions[ROWS];
static float shares[ROWS];

/* Matrix products */

#ifdef __AVX512F__
enum { FLOATS = 16, PATCH_ROWS = 8 }; /* 32 registers of 16 floats */
#else
enum { FLOATS = 8, PATCH_ROWS = 4 }; /* 16 registers of 8 floats */
#endif
typedef float Vector __attribute__((vector_size(4 * FLOATS), may_alias));
typedef struct { const float *at; int down, across; } Left;
typedef enum { SET, ADD } Mode;
#define PLAIN(matrix, columns) ((Left){matrix, columns, 1})
#define TURNED(matrix, columns) ((Left){matrix, 1, columns})
#define INLINE static inline __attribute__((always_inline))

/* PATCH_ROWS rows and `vectors` × FLOATS columns of a product, which fit in the registers. */
INLINE void patch(Mode mode, float *c, int c_down, Left a, const float *b, int b_down, int depth,
                  int vectors) {
    Vector sums[PATCH_ROWS][2];
    for (int i = 0; i < PATCH_ROWS; i++)
        for (int j = 0; j < vectors; j++)
            sums[i][j] = mode == ADD ? ((Vector *)(c + i * c_down))[j] : (Vector){0};
    for (int k = 0; k < depth; k++)
        for (int i = 0; i < PATCH_ROWS; i++)
            for (int j = 0; j < vectors; j++)
                sums[i][j] += a.at[i * a.down + k * a.across] * ((const Vector *)(b + k * b_down))[j];
    for (int i = 0; i < PATCH_ROWS; i++)
        for (int j = 0; j < vectors; j++) ((Vector *)(c + i * c_down))[j] = sums[i][j];
}

/* c = a·b or c += a·b, where c is height × breadth. */
INLINE void multiply(Mode mode, float *c, int c_down, Left a, const float *b, int b_down,
                     int height, int depth, int breadth) {
    static float panel[(HIDDEN + ROWS) * 2 * FLOATS] ALIGNED;
    for (int j = 0; j < breadth; j += 2 * FLOATS) {
        const float *right = b + j;
        int right_down = b_down;
        if (b_down > 4 * LANES && breadth - j > FLOATS && height > LANES) {
            /* Rows so far apart would evict one another from the cache. */
            for (int k = 0; k < depth; k++)
                memcpy(panel + k * 2 * FLOATS, right + k * b_down, 2 * sizeof(Vector));
            right = panel, right_down = 2 * FLOATS;
        }
        for (int i = 0; i < height; i += PATCH_ROWS) {
            Left left = {a.at + i * a.down, a.down, a.across};
            float *corner = c + i * c_down + j;
            if (breadth - j > FLOATS) patch(mode, corner, c_down, left, right, right_down, depth, 2);
            else patch(mode, corner, c_down, left, right, right_down, depth, 1);
        }
    }
}

INLINE void transpose(float *restrict to, int to_down, const float *restrict from, int height,
                      int breadth) {
    for (int top = 0; top < height; top += LANES)
        for (int j = 0; j < breadth; j++)
            for (int i = top; i < top + LANES; i++) to[j * to_down + i] = from[i * breadth + j];
}

/* Layers. Each `d_x` is the loss's gradient with respect to x. */

INLINE void linear(Mode mode, float *y, const float *x, const float *turned_weight,
                   const float *bias, int in, int out) {
    multiply(mode, y, out, PLAIN(x, in), turned_weight, out, rows, in, out);
    for (int row = 0; row < rows; row++)
        for (int j = 0; j < out; j++) y[row * out + j] += bias[j];
}

INLINE void linear_back(Mode mode, float *d_x, const float *d_y, const float *x,
                        const float *weight, float *d_weight, float *d_bias, int in, int out) {
    multiply(ADD, d_weight, in, TURNED(d_y, out), x, in, out, rows, in);
    multiply(mode, d_x, in, PLAIN(d_y, out), weight, in, rows, out, in);
    for (int row = 0; row < rows; row++)
        for (int j = 0; j < out; j++) d_bias[j] += d_y[row * out + j];
}

#define LINEAR(mode, y, x, name, in, out)                                                          \
    linear(mode, y, x, turned[layer].name.weight, model.blocks[layer].name.bias, in, out)
#define LINEAR_BACK(mode, d_x, d_y, x, name, in, out)                                              \
    linear_back(mode, d_x, d_y, x, model.blocks[layer].name.weight,                                \
                gradient.blocks[layer].name.weight, gradient.blocks[layer].name.bias, in, out)

static void norm(Normed *restrict y, const float *restrict stream, const Norm *restrict weights) {
    for (int row = 0; row < rows; row++) {
        const float *x = stream + row * WIDTH;
        float mean = 0, variance = 0;
#pragma omp simd reduction(+ : mean)
        for (int j = 0; j < WIDTH; j++) mean += x[j] / WIDTH;
#pragma omp simd reduction(+ : variance)
        for (int j = 0; j < WIDTH; j++) variance += (x[j] - mean) * (x[j] - mean) / WIDTH;
        float inverse = y->inverse_spread[row] = 1 / sqrtf(variance + EPSILON);
#pragma omp simd
        for (int j = 0; j < WIDTH; j++) {
            float unit = y->unit[row * WIDTH + j] = (x[j] - mean) * inverse;
            y->out[row * WIDTH + j] = weights->scale[j] * unit + weights->shift[j];
        }
    }
}

/* It adds to `d_stream`, which is the residual connection. */
static void norm_back(float *restrict d_stream, const float *restrict d_out, const Normed *y,
                      const Norm *weights, Norm *restrict d_weights) {
    for (int row = 0; row < rows; row++) {
        const float *d_y = d_out + row * WIDTH, *unit = y->unit + row * WIDTH;
        float mean = 0, along = 0;
#pragma omp simd reduction(+ : mean, along)
        for (int j = 0; j < WIDTH; j++) {
            d_weights->scale[j] += d_y[j] * unit[j];
            d_weights->shift[j] += d_y[j];
            mean += d_y[j] * weights->scale[j] / WIDTH;
            along += d_y[j] * weights->scale[j] * unit[j] / WIDTH;
        }
#pragma omp simd
        for (int j = 0; j < WIDTH; j++)
            d_stream[row * WIDTH + j] +=
                (d_y[j] * weights->scale[j] - mean - unit[j] * along) * y->inverse_spread[row];
    }
}

/* The softmax of `scale` × scores[first…last], with zeros in the rest of the `count`. */
INLINE void softmax(float *scores, int count, int first, int last, float scale) {
    float most = scores[last], total = 0;
#pragma omp simd reduction(max : most)
    for (int j = 0; j < count; j++) {
        float score = scores[j];
        most = fmaxf(most, (j >= first) & (j <= last) ? score : -1e30f);
    }
#pragma omp simd reduction(+ : total)
    for (int j = 0; j < count; j++) {
        float seen = (j >= first) & (j <= last);
        /* e⁻⁶⁰ is lost beside e⁰, and the vector `expf` is slow on much less. */
        total += scores[j] = seen * expf(fmaxf(fminf(scores[j] - most, 0) * scale, -60));
    }
#pragma omp simd
    for (int j = 0; j < count; j++) scores[j] /= total;
}

/* Queries go LANES at a time, from row `top`. No key before this one is in their sentences. */
static int earliest_key(int top) { return (top - positions[top]) / LANES * LANES; }

static void attend(Kept *k) {
    static float turned_keys[WIDTH * ROWS] ALIGNED;
    transpose(turned_keys, ROWS, k->keys, rows, WIDTH);
    for (int top = 0; top < rows; top += LANES) {
        int from = earliest_key(top), count = top + LANES - from;
        float *weights = k->attention + top * ROWS;
        multiply(SET, weights, ROWS, PLAIN(k->queries + top * WIDTH, WIDTH), turned_keys + from,
                 ROWS, LANES, WIDTH, count);
        for (int row = top; row < top + LANES; row++)
            softmax(k->attention + row * ROWS, count, row - positions[row] - from, row - from,
                    1 / sqrtf(WIDTH));
        multiply(SET, k->blend + top * WIDTH, WIDTH, PLAIN(weights, ROWS),
                 k->values + from * WIDTH, WIDTH, LANES, count, WIDTH);
    }
}

static void attend_back(float *d_queries, float *d_keys, float *d_values, const float *d_blend,
                        const Kept *k) {
    static float turned_values[WIDTH * ROWS] ALIGNED, d_scores[LANES * ROWS] ALIGNED;
    transpose(turned_values, ROWS, k->values, rows, WIDTH);
    memset(d_keys, 0, sizeof(Stream));
    memset(d_values, 0, sizeof(Stream));
    for (int top = 0; top < rows; top += LANES) {
        int from = earliest_key(top), count = top + LANES - from;
        const float *weights = k->attention + top * ROWS, *d_part = d_blend + top * WIDTH;
        multiply(ADD, d_values + from * WIDTH, WIDTH, TURNED(weights, ROWS), d_part, WIDTH, count,
                 LANES, WIDTH);
        multiply(SET, d_scores, ROWS, PLAIN(d_part, WIDTH), turned_values + from, ROWS, LANES,
                 WIDTH, count);
        for (int i = 0; i < LANES; i++) {
            const float *weight = weights + i * ROWS;
            float *d = d_scores + i * ROWS, mean = 0;
#pragma omp simd reduction(+ : mean)
            for (int j = 0; j < count; j++) mean += weight[j] * d[j];
#pragma omp simd
            for (int j = 0; j < count; j++) d[j] = weight[j] * (d[j] - mean) / sqrtf(WIDTH);
        }
        multiply(SET, d_queries + top * WIDTH, WIDTH, PLAIN(d_scores, ROWS),
                 k->keys + from * WIDTH, WIDTH, LANES, count, WIDTH);
        multiply(ADD, d_keys + from * WIDTH, WIDTH, TURNED(d_scores, ROWS),
                 k->queries + top * WIDTH, WIDTH, count, LANES, WIDTH);
    }
}

static void block(int layer, float *stream) {
    Kept *k = &kept[layer];
    norm(&k->attention_in, stream, &model.blocks[layer].attention_norm);
    LINEAR(SET, k->queries, k->attention_in.out, query, WIDTH, WIDTH);
    LINEAR(SET, k->keys, k->attention_in.out, key, WIDTH, WIDTH);
    LINEAR(SET, k->values, k->attention_in.out, value, WIDTH, WIDTH);
    attend(k);
    LINEAR(ADD, stream, k->blend, out, WIDTH, WIDTH);

    norm(&k->mlp_in, stream, &model.blocks[layer].mlp_norm);
    LINEAR(SET, k->hidden, k->mlp_in.out, up, WIDTH, HIDDEN);
    for (int i = 0; i < rows * HIDDEN; i++) k->hidden[i] = fmaxf(k->hidden[i], 0);
    LINEAR(ADD, stream, k->hidden, down, HIDDEN, WIDTH);
}

static void block_back(int layer, float *d_stream) {
    static Stream d_in ALIGNED, d_blend ALIGNED, d_queries ALIGNED, d_keys ALIGNED, d_values ALIGNED;
    static float d_hidden[ROWS * HIDDEN] ALIGNED;
    const Kept *k = &kept[layer];
    const Block *weights = &model.blocks[layer];
    Block *d_weights = &gradient.blocks[layer];

    LINEAR_BACK(SET, d_hidden, d_stream, k->hidden, down, HIDDEN, WIDTH);
    for (int i = 0; i < rows * HIDDEN; i++) d_hidden[i] *= k->hidden[i] > 0;
    LINEAR_BACK(SET, d_in, d_hidden, k->mlp_in.out, up, WIDTH, HIDDEN);
    norm_back(d_stream, d_in, &k->mlp_in, &weights->mlp_norm, &d_weights->mlp_norm);

    LINEAR_BACK(SET, d_blend, d_stream, k->blend, out, WIDTH, WIDTH);
    attend_back(d_queries, d_keys, d_values, d_blend, k);
    LINEAR_BACK(SET, d_in, d_queries, k->attention_in.out, query, WIDTH, WIDTH);
    LINEAR_BACK(ADD, d_in, d_keys, k->attention_in.out, key, WIDTH, WIDTH);
    LINEAR_BACK(ADD, d_in, d_values, k->attention_in.out, value, WIDTH, WIDTH);
    norm_back(d_stream, d_in, &k->attention_in, &weights->attention_norm,
              &d_weights->attention_norm);
}

/* The rows' part of the loss. The logits are replaced by their gradient. */
static float cross_entropy(float *logits) {
    float loss = 0;
    for (int row = 0; row < rows; row++) {
        float *odds = logits + row * CLASSES;
        softmax(odds, CLASSES, 0, VOCABULARY - 1, 1);
        loss -= shares[row] * logf(odds[targets[row]]);
#pragma omp simd
        for (int j = 0; j < CLASSES; j++) odds[j] = (odds[j] - (j == targets[row])) * shares[row];
    }
    return loss;
}

/* Forward and back over the sentences in hand, adding to the gradient. Gives their loss. */
static float pass(void) {
    static Stream stream ALIGNED, d_stream ALIGNED, d_final ALIGNED;
    static Normed final ALIGNED;
    static float logits[ROWS * CLASSES] ALIGNED;

    for (; rows % LANES; rows++) shares[rows] = inputs[rows] = targets[rows] = positions[rows] = 0;
    for (int row = 0; row < rows; row++)
        for (int j = 0; j < WIDTH; j++)
            stream[row * WIDTH + j] = model.tokens[inputs[row]][j] + model.places[positions[row]][j];
    for (int layer = 0; layer < LAYERS; layer++) block(layer, stream);
    norm(&final, stream, &model.final_norm);
    multiply(SET, logits, CLASSES, PLAIN(final.out, WIDTH), turned_readout, CLASSES, rows, WIDTH,
             CLASSES);
    float loss = cross_entropy(logits);

    multiply(ADD, d_readout, WIDTH, TURNED(logits, CLASSES), final.out, WIDTH, CLASSES, rows, WIDTH);
    multiply(SET, d_final, WIDTH, PLAIN(logits, CLASSES), readout, WIDTH, rows, VOCABULARY, WIDTH);
    memset(d_stream, 0, sizeof d_stream);
    norm_back(d_stream, d_final, &final, &model.final_norm, &gradient.final_norm);
    for (int layer = LAYERS - 1; layer >= 0; layer--) block_back(layer, d_stream);
    for (int row = 0; row < rows; row++)
        for (int j = 0; j < WIDTH; j++) {
            gradient.tokens[inputs[row]][j] += d_stream[row * WIDTH + j];
            gradient.places[positions[row]][j] += d_stream[row * WIDTH + j];
        }
    rows = 0;
    return loss;
}

static void take_weights(const float *weights) {
    memcpy(&model, weights, sizeof model);
    memcpy(readout, model.tokens, sizeof model.tokens);
    transpose(turned_readout, CLASSES, readout, CLASSES, WIDTH);
    for (int layer = 0; layer < LAYERS; layer++) {
#define TURN(name, in, out)                                                                        \
    transpose(turned[layer].name.weight, out, model.blocks[layer].name.weight, out, in)
        TURN(query, WIDTH, WIDTH);
        TURN(key, WIDTH, WIDTH);
        TURN(value, WIDTH, WIDTH);
        TURN(out, WIDTH, WIDTH);
        TURN(up, WIDTH, HIDDEN);
        TURN(down, HIDDEN, WIDTH);
    }
}

/* The batch's sentences lie end to end in the three columns. */
float loss_and_gradient(const float *weights, int sentences, const int *lengths,
                        const int *all_inputs, const int *all_targets, const float *all_shares,
                        float *result) {
    take_weights(weights);
    memset(&gradient, 0, sizeof gradient);
    memset(d_readout, 0, sizeof d_readout);
    float loss = 0;
    for (int sentence = 0, at = 0; sentence < sentences; sentence++) {
        if (rows + lengths[sentence] > ROWS) loss += pass();
        for (int position = 0; position < lengths[sentence]; position++, rows++, at++) {
            inputs[rows] = all_inputs[at];
            targets[rows] = all_targets[at];
            shares[rows] = all_shares[at];
            positions[rows] = position;
        }
    }
    loss += pass();
    for (int token = 0; token < VOCABULARY; token++)
        for (int j = 0; j < WIDTH; j++) gradient.tokens[token][j] += d_readout[token * WIDTH + j];
    memcpy(result, &gradient, sizeof gradient);
    return loss;
}
