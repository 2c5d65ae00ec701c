/* How sums and averages of floats on device memory round.
 *
 *   rcx run -n RANKS gpu_rounding once|range...
 *
 * "once" holds where one rank reduces all of an element's inputs, and "range" for any algorithm.
 */
#include <math.h>
#include <rcx.h>
#include <stdint.h>
#include <string.h>

#include "cuda_driver.h"
#include "require.h"

static const struct format {
    ncclDataType_t type;
    int mantissa_bits, bias;
    uint16_t largest;
} FORMATS[] = {{ncclBfloat16, 7, 127, 0x7f7f}, {ncclFloat16, 10, 15, 0x7bff}};

static int rank, ranks;
static ncclComm_t comm;
static void *stream;

/* For positive values. It rounds to nearest, and ties to even. */
static uint16_t encode(const struct format *format, double value)
{
    int exponent = value > 0 && ilogb(value) + format->bias > 1 ? ilogb(value) : 1 - format->bias;
    double steps = nearbyint(ldexp(value, format->mantissa_bits - exponent));
    return ((exponent + format->bias - 1) << format->mantissa_bits) + (int)steps;
}

/* It is exact in either format, and sums of these are exact in f32. */
static double input(int of_rank, size_t i)
{
    uint32_t bits = (uint32_t)(i * 64 + of_rank + 1) * 2654435761u;
    return ldexp(bits >> 24, -(int)(bits >> 16 & 7));
}

static void all_reduce(const struct format *format, ncclRedOp_t op, uint16_t *values, size_t count)
{
    float *buffer;
    CU(cuMemAlloc_v2, &buffer, count * sizeof *values);
    cu_copy(buffer, values, count * sizeof *values, stream);
    OK(ncclAllReduce(buffer, buffer, count, format->type, op, comm, stream));
    cu_copy(values, buffer, count * sizeof *values, stream);
    CU(cuMemFree_v2, buffer);
}

static void rounds_once(const struct format *format, uint16_t *values, size_t count)
{
    for (int averages = 0; averages < 2; averages++) {
        for (size_t i = 0; i < count; i++)
            values[i] = encode(format, input(rank, i));
        all_reduce(format, averages ? ncclAvg : ncclSum, values, count);
        for (size_t i = 0; i < count; i++) {
            float sum = 0;
            for (int of_rank = 0; of_rank < ranks; of_rank++)
                sum += input(of_rank, i);
            REQUIRE(values[i] == encode(format, averages ? sum / ranks : sum));
        }
    }
}

/* The average of the largest number is finite, and that of a subnormal one is not 0. */
static void keeps_range(const struct format *format, uint16_t *values, size_t count)
{
    const uint16_t inputs[] = {format->largest, 2};
    for (size_t i = 0; i < count; i++)
        values[i] = inputs[i % 2];
    all_reduce(format, ncclAvg, values, count);
    for (size_t i = 0; i < count; i++)
        REQUIRE(i % 2 ? values[i] >= 1 && values[i] <= 4
                      : values[i] <= format->largest && values[i] >= format->largest - ranks);
}

/* Partners that add each other's values must agree even where weighting them underflows. */
static void agrees_on_tiny_floats(void)
{
    uint32_t own[2] = {1 + rank, 0x00800001 + rank}, first[2];
    float *buffer;
    CU(cuMemAlloc_v2, &buffer, sizeof own);
    cu_copy(buffer, own, sizeof own, stream);
    OK(ncclAllReduce(buffer, buffer, 2, ncclFloat32, ncclAvg, comm, stream));
    cu_copy(own, buffer, sizeof own, stream);
    OK(ncclBcast(buffer, 2, ncclFloat32, 0, comm, stream));
    cu_copy(first, buffer, sizeof first, stream);
    REQUIRE(memcmp(own, first, sizeof own) == 0);
}

int main(int argc, char **argv)
{
    /* These take packets in one shot, packets in two, and the staging buffers. */
    const size_t row = getenv("ON_STAND_IN") ? 64 : 4096, counts[] = {51, 24 * row, 640 * row + 3};
    uint16_t *values = malloc(counts[2] * sizeof *values);
    REQUIRE(argc > 1 && values && getenv("RCX_LOCAL_RANK"));
    cu_select_for(atoi(getenv("RCX_LOCAL_RANK")));
    stream = cu_stream();
    OK(rcxCommInitWorld(&comm));
    OK(ncclCommUserRank(comm, &rank));
    OK(ncclCommCount(comm, &ranks));
    for (char **name = argv + 1; *name; name++)
        for (int format = 0; format < 2; format++)
            for (int size = 0; size < 3; size++)
                (strcmp(*name, "once") == 0 ? rounds_once : keeps_range)(FORMATS + format, values,
                                                                         counts[size]);
    agrees_on_tiny_floats();
    OK(ncclCommDestroy(comm));
    return 0;
}
