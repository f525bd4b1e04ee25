/* Times in MPI what src/bin/time_fabric.rs times in the fabric, with the same checks, and prints the
 * nanoseconds per operation. Its arguments are put, get, accumulate, ping-pong or a collective; the
 * bytes; and --slices for local buffers from malloc, where the default is MPI_Alloc_mem. The library
 * allocates the window in shared memory, as the fabric does. A collective's result goes to memory
 * from malloc. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { STRETCHES = 50 };
enum collective { ALLGATHER, ALL_TO_ALL, GATHER, SCATTER, REDUCE, COLLECTIVES };
static const char *const NAMES[] = {"allgather", "all-to-all", "gather", "scatter", "reduce"};

static void require(int is_so, const char *what) {
    if (is_so) return;
    fprintf(stderr, "mpi: %s\n", what);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static double *allocate(int bytes, int is_own) {
    double *values = NULL;
    if (is_own) values = malloc(bytes);
    else MPI_Alloc_mem(bytes, MPI_INFO_NULL, &values);
    require(values != NULL, "there is no memory");
    return values;
}

/* An element of a rank's source buffer. The rank's window starts with the negated values. */
static double value(int rank, int len, int index) { return (double)rank * len + index + 1; }

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Prints the median time of one of `steps` steps. `times` has the ends of the stretches. */
static void report(double *times, int steps) {
    for (int index = 0; index < STRETCHES; index++) times[index] = times[index + 1] - times[index];
    qsort(times, STRETCHES, sizeof *times, compare);
    printf("%f\n", (times[STRETCHES / 2 - 1] + times[STRETCHES / 2]) / 2 * 1e9 / steps);
}

static void call(enum collective test, int rank, int root, uint64_t *from, uint64_t *into, int len) {
    MPI_Datatype type = MPI_UINT64_T;
    MPI_Comm world = MPI_COMM_WORLD;
    if (test == ALLGATHER) MPI_Allgather(from, len, type, into, len, type, world);
    else if (test == ALL_TO_ALL) MPI_Alltoall(from, len, type, into, len, type, world);
    else if (test == GATHER) MPI_Gather(from, len, type, into, len, type, root, world);
    else if (test == SCATTER) MPI_Scatter(from, len, type, into, len, type, root, world);
    else if (rank == root) MPI_Reduce(MPI_IN_PLACE, from, len, type, MPI_SUM, root, world);
    else MPI_Reduce(from, NULL, len, type, MPI_SUM, root, world);
}

static void fill(int rank, uint64_t *from, uint64_t *into, int len) {
    for (int index = 0; index < 2 * len; index++) from[index] = 2 * len * rank + index + 1;
    memset(into, 0, 2 * len * sizeof *into);
}

static int receives(enum collective test, int rank, int root) {
    return test == SCATTER ? rank != root : test < GATHER || rank == root;
}

static int time_collective(enum collective test, int rank, int len, int count, int is_own) {
    int peer = 1 - rank, has_two_blocks = test == ALL_TO_ALL || test == SCATTER;
    int sent = has_two_blocks ? peer * len : 0, arrived = test == SCATTER ? 0 : peer * len;
    uint64_t *from = (uint64_t *)allocate(16 * len, is_own), *into = (uint64_t *)allocate(16 * len, 1);
    double times[STRETCHES + 1] = {0};
    fill(rank, from, into, len);
    for (int step = -count / 10, next = 0; step < count; step++) {
        if (step == next * (count / STRETCHES)) times[next++] = MPI_Wtime();
        uint64_t stamp = from[sent] = step + count;
        call(test, rank, step & 1, from, into, len);
        int has_arrived = test == REDUCE ? from[0] == 2 * stamp : into[arrived] == stamp;
        require(has_arrived || !receives(test, rank, step & 1), "a step has not arrived");
    }
    times[STRETCHES] = MPI_Wtime();
    for (int root = 0; root < 2; root++) {
        fill(rank, from, into, len);
        call(test, rank, root, from, into, len);
        for (int index = 0; index < len; index++) {
            uint64_t of_first = has_two_blocks * rank * len + index + 1, of_second = of_first + 2 * len;
            int is_right = test == SCATTER               ? into[index] == (root ? of_second : of_first)
                           : !receives(test, rank, root) ? from[index] == (rank ? of_second : of_first)
                           : test == REDUCE              ? from[index] == of_first + of_second
                                                         : into[index] == of_first && into[len + index] == of_second;
            require(is_right, "the elements are wrong");
        }
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) report(times, count / STRETCHES);
    return MPI_Finalize();
}

int main(int argc, char **argv) {
    MPI_Comm world = MPI_COMM_WORLD;
    MPI_Win window;
    MPI_Init(NULL, NULL);
    require(argc > 2 && atoi(argv[2]) >= 8, "usage: mpi TEST BYTES [--slices]");
    int rank, bytes = atoi(argv[2]), len = bytes / 8, count = bytes > 4096 ? 1500 : 200000;
    int is_own = argc > 3 && !strcmp(argv[3], "--slices"), stretch = count / STRETCHES;
    MPI_Comm_rank(world, &rank);
    for (enum collective test = 0; test < COLLECTIVES; test++)
        if (!strcmp(argv[1], NAMES[test])) return time_collective(test, rank, len, count, is_own);
    int is_put = !strcmp(argv[1], "put"), is_get = !strcmp(argv[1], "get");
    int is_ping_pong = !strcmp(argv[1], "ping-pong"), is_sum = !strcmp(argv[1], "accumulate");
    require(is_put || is_get || is_ping_pong || is_sum, "there is no such test");
    double *from = allocate(bytes, is_own), *into = allocate(bytes, is_own), *exposed;
    double times[STRETCHES + 1] = {0};
    int peer = 1 - rank;
    MPI_Win_allocate_shared(bytes, 8, MPI_INFO_NULL, world, &exposed, &window);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
    for (int index = 0; index < len; index++) {
        from[index] = value(rank, len, index);
        exposed[index] = -from[index];
        into[index] = 0;
    }
    MPI_Win_sync(window);
    MPI_Barrier(world);

    for (int step = -count / 10, next = 0; step < count && (is_ping_pong || rank == 0); step++) {
        if (step == next * stretch) times[next++] = MPI_Wtime();
        if (is_ping_pong) {
            from[0] = step + 0.5;
            if (rank == 0) MPI_Send(from, len, MPI_DOUBLE, peer, 0, world);
            MPI_Recv(into, len, MPI_DOUBLE, peer, 0, world, MPI_STATUS_IGNORE);
            require(into[0] == step + 0.5, "a message has not arrived");
            if (rank == 1) MPI_Send(from, len, MPI_DOUBLE, peer, 0, world);
            continue;
        }
        if (is_put) {
            from[0] = step + 0.5;
            MPI_Put(from, len, MPI_DOUBLE, peer, 0, len, MPI_DOUBLE, window);
        } else if (is_get) {
            into[0] = 0;
            MPI_Get(into, len, MPI_DOUBLE, peer, 0, len, MPI_DOUBLE, window);
        } else {
            MPI_Accumulate(from, len, MPI_DOUBLE, peer, 0, len, MPI_DOUBLE, MPI_SUM, window);
        }
        MPI_Win_flush(peer, window);
        require(!is_get || into[0] == -value(peer, len, 0), "a get has not arrived");
    }
    times[STRETCHES] = MPI_Wtime();
    MPI_Barrier(world);
    MPI_Win_sync(window);

    for (int index = 0; index < len; index++) {
        double theirs = value(peer, len, index), last_sent = index == 0 ? count - 0.5 : theirs;
        double sum = (count + count / 10) * theirs - value(rank, len, index);
        if (is_ping_pong) require(into[index] == last_sent, "the last message is wrong");
        if (is_get && rank == 0) require(into[index] == -theirs, "the last get is wrong");
        if (is_put && rank == 1) require(exposed[index] == last_sent, "the last put is wrong");
        if (is_sum && rank == 1) require(exposed[index] == sum, "the sums are wrong");
    }
    MPI_Barrier(world);

    if (rank == 0) report(times, stretch * (1 + is_ping_pong));
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    return MPI_Finalize();
}
