/* Data-parallel training of a small character-level model.
 *
 *     rcx cc -O2 examples/train/train.c -o train -lm                  # for CPUs
 *     CC=nvcc rcx cc -O2 -x cu examples/train/train.c -o train        # for NVIDIA GPUs
 *     rcx run -n 4 ./train [TEXT_FILE]
 *
 * Every rank holds the whole model. In each step it computes the gradients of its share of the
 * batch, an allreduce sums them, and all ranks make the same update. The batches do not depend on
 * the number of ranks, so neither does the result, apart from rounding. */
#include <inttypes.h>
#include <rcx.h>

#include "files.h"
#include "model.h"
#include "options.h"

#define CHECK(call)                                                               \
    do {                                                                          \
        ncclResult_t result = (call);                                             \
        if (result != ncclSuccess) {                                              \
            refuse("%s: %s", ncclGetErrorString(result), ncclGetLastError(NULL)); \
            exit(1);                                                              \
        }                                                                         \
    } while (0)

typedef struct {
    ncclComm_t comm;
    int rank, size;
} World;

/* What rank 0 tells the others, so that only its host needs the text file. */
typedef struct {
    bool proceed;
    int exit_code; /* if not */
    Settings settings;
    size_t text_length;
} Job;

static Job prepare_job(int argc, char** argv, Options* options, Text* text) {
    Job job = {false, 2, {0, 0, 0, 0}, 0};
    if (!parse_options(argc, argv, options)) return job;
    if (options->help) {
        fputs(USAGE, stdout);
        job.exit_code = 0;
        return job;
    }
    job.proceed = read_text(options->text_path, text) &&
                  (options->save_path == NULL || can_save(options->save_path, options->text_path));
    job.settings = options->settings;
    job.text_length = text->length;
    return job;
}

/* Replaces each character by its place among those that occur, and returns how many do. */
static int number_symbols(Text text) {
    bool occurs[256] = {false};
    unsigned char number[256];
    int symbols = 0;
    for (size_t i = 0; i < text.length; i++) occurs[text.bytes[i]] = true;
    for (int byte = 0; byte < 256; byte++) number[byte] = occurs[byte] ? symbols++ : 0;
    for (size_t i = 0; i < text.length; i++) text.bytes[i] = number[text.bytes[i]];
    return symbols;
}

static uint32_t next_random(uint64_t* state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(*state >> 32);
}

static void initialize_weights(World world, Model model, int seed) {
    if (world.rank == 0) {
        uint64_t random = ~(uint64_t)seed;
        float* weights = (float*)host_zeros(model.weight_count * sizeof(float));
        for (int i = 0; i < model.weight_count; i++)
            weights[i] = (float)(next_random(&random) / 4294967296.0 - 0.5) * 0.4f;
        device_copy(model.weights.all, weights, model.weight_count * sizeof(float));
        free(weights);
    }
    float* all = model.weights.all;
    CHECK(ncclBroadcast(all, all, model.buffer_count, ncclFloat, 0, world.comm, NULL));
}

/* Example e of a batch belongs to rank e % size. */
static int share_of(World world, int batch) {
    return batch / world.size + (world.rank < batch % world.size);
}

static void train(World world, Model model, Text text, Settings settings) {
    size_t starts = text.length - CONTEXT;
    size_t steps = (starts + settings.batch - 1) / settings.batch;
    unsigned char* windows = (unsigned char*)host_zeros((model.examples + 1) * WINDOW);
    float* gradients = model.gradients.all;
    uint64_t random = settings.seed;
    for (int epoch = 1; epoch <= settings.epochs; epoch++) {
        double epoch_loss = 0;
        for (size_t step = 0; step < steps; step++) {
            /* Every rank draws the whole batch, and keeps its share. */
            for (int e = 0; e < settings.batch; e++) {
                const unsigned char* window = text.bytes + next_random(&random) % starts;
                if (e % world.size == world.rank)
                    memcpy(windows + e / world.size * WINDOW, window, WINDOW);
            }
            device_copy(model.windows, windows, model.examples * WINDOW);

            compute_gradients(model);
            CHECK(ncclAllReduce(gradients, gradients, model.buffer_count, ncclFloat, ncclSum,
                                world.comm, NULL));
            RUN(descend, model, (float)(settings.learning_rate / settings.batch));

            float loss;
            device_copy(&loss, model.loss, sizeof loss);
            epoch_loss += (double)loss / settings.batch / steps;
        }
        if (world.rank == 0) printf("epoch %d: loss %.4f\n", epoch, epoch_loss);
    }
    free(windows);
}

/* Compares a hash of every bit of the weights (FNV-1a) across the ranks. */
static bool all_ranks_agree(World world, const float* weights, int count) {
    uint64_t own = 14695981039346656037u;
    for (size_t i = 0; i < count * sizeof *weights; i++)
        own = (own ^ ((const unsigned char*)weights)[i]) * 1099511628211u;

    uint64_t* gathered = (uint64_t*)device_zeros(world.size * sizeof own);
    uint64_t* hashes = (uint64_t*)host_zeros(world.size * sizeof own);
    device_copy(gathered + world.rank, &own, sizeof own);
    CHECK(ncclAllGather(gathered + world.rank, gathered, 1, ncclUint64, world.comm, NULL));
    device_copy(hashes, gathered, world.size * sizeof own);

    int odd = 0;
    while (odd < world.size && hashes[odd] == hashes[0]) odd++;
    if (world.rank == 0 && odd < world.size) refuse("ranks 0 and %d have different weights", odd);
    if (world.rank == 0 && odd == world.size)
        printf("weights are identical on all ranks (hash %016" PRIx64 ")\n", own);
    device_free(gathered);
    free(hashes);
    return odd == world.size;
}

static bool run(World world, Settings settings, Text text, const char* save_path) {
    Model model = model_create(number_symbols(text), share_of(world, settings.batch));
    if (world.rank == 0)
        printf("training %d weights on %zu characters with %d " DEVICE_NAME " rank%s\n",
               model.weight_count, text.length, world.size, world.size == 1 ? "" : "s");
    initialize_weights(world, model, settings.seed);
    train(world, model, text, settings);

    float* weights = (float*)host_zeros(model.weight_count * sizeof(float));
    device_copy(weights, model.weights.all, model.weight_count * sizeof(float));
    bool succeeded = all_ranks_agree(world, weights, model.weight_count) &&
                     (save_path == NULL || save_weights(save_path, weights, model.weight_count));
    free(weights);
    model_destroy(model);
    return succeeded;
}

int main(int argc, char** argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    World world;
    device_select();
    CHECK(rcxCommInitWorld(&world.comm));
    CHECK(ncclCommUserRank(world.comm, &world.rank));
    CHECK(ncclCommCount(world.comm, &world.size));

    Options options = {{0, 0, 0, 0}, NULL, NULL, false};
    Text text = {NULL, 0};
    Job job;
    if (world.rank == 0) job = prepare_job(argc, argv, &options, &text);
    CHECK(ncclBroadcast(&job, &job, sizeof job, ncclUint8, 0, world.comm, NULL));
    if (job.proceed) {
        text.length = job.text_length;
        if (world.rank != 0) text.bytes = (unsigned char*)host_zeros(text.length);
        CHECK(ncclBroadcast(text.bytes, text.bytes, text.length, ncclUint8, 0, world.comm, NULL));
        job.exit_code = run(world, job.settings, text, options.save_path) ? 0 : 1;
    }
    free(text.bytes);
    CHECK(ncclCommDestroy(world.comm));
    return job.exit_code;
}
