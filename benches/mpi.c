/* Times in MPI what src/bin/time_fabric.rs times in the fabric, with the same checks, and prints the
 * nanoseconds per operation. Its arguments are put, get, accumulate or ping-pong; the bytes; and
 * --slices for local buffers from malloc, where the default is MPI_Alloc_mem. The library allocates
 * the window in shared memory, as the fabric does. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { STRETCHES = 50 };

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

int main(int argc, char **argv) {
    MPI_Comm world = MPI_COMM_WORLD;
    MPI_Win window;
    MPI_Init(NULL, NULL);
    require(argc > 2 && atoi(argv[2]) >= 8, "usage: mpi TEST BYTES [--slices]");
    int rank, bytes = atoi(argv[2]), len = bytes / 8, count = bytes > 4096 ? 1500 : 200000;
    int is_put = !strcmp(argv[1], "put"), is_get = !strcmp(argv[1], "get");
    int is_ping_pong = !strcmp(argv[1], "ping-pong"), is_sum = !strcmp(argv[1], "accumulate");
    require(is_put || is_get || is_ping_pong || is_sum, "there is no such test");
    int is_own = argc > 3 && !strcmp(argv[3], "--slices"), stretch = count / STRETCHES;
    double *from = allocate(bytes, is_own), *into = allocate(bytes, is_own), *exposed;
    double times[STRETCHES + 1] = {0};
    MPI_Comm_rank(world, &rank);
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

    for (int index = 0; index < STRETCHES; index++) times[index] = times[index + 1] - times[index];
    qsort(times, STRETCHES, sizeof *times, compare);
    double median = (times[STRETCHES / 2 - 1] + times[STRETCHES / 2]) / 2;
    if (rank == 0) printf("%f\n", median * 1e9 / stretch / (1 + is_ping_pong));
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    return MPI_Finalize();
}
