/* Times in MPI what src/bin/time_fabric.rs times in the fabric, and prints the nanoseconds for each time.
 * Its arguments are put, get, accumulate or ping-pong; the bytes; and `allocate` for a window from
 * MPI_Win_allocate_shared, where the default is MPI_Win_create. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static double *ones(int len) {
    double *values = malloc(len * sizeof *values);
    for (int index = 0; index < len; index++) values[index] = 1;
    return values;
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    int rank, bytes = atoi(argv[2]), len = bytes / 8, count = bytes > 4096 ? 1500 : 200000;
    int is_put = !strcmp(argv[1], "put"), is_get = !strcmp(argv[1], "get");
    int is_ping_pong = !strcmp(argv[1], "ping-pong"), is_allocated = argc > 3;
    double *from = ones(len), *into = ones(len), *exposed = ones(len), times[51] = {0};
    int stretch = count / 50;
    MPI_Comm world = MPI_COMM_WORLD;
    MPI_Win window;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(world, &rank);
    if (is_allocated) MPI_Win_allocate_shared(bytes, 8, MPI_INFO_NULL, world, &exposed, &window);
    else MPI_Win_create(exposed, bytes, 8, MPI_INFO_NULL, world, &window);
    memcpy(exposed, from, bytes);
    MPI_Win_lock_all(0, window);
    MPI_Barrier(world);

    for (int step = -count / 10; step < count && (is_ping_pong || rank == 0); step++) {
        if (step >= 0 && step % stretch == 0) times[step / stretch] = MPI_Wtime();
        if (is_ping_pong) {
            if (rank == 0) MPI_Send(from, len, MPI_DOUBLE, 1, 0, world);
            MPI_Recv(into, len, MPI_DOUBLE, 1 - rank, 0, world, MPI_STATUS_IGNORE);
            if (rank == 1) MPI_Send(from, len, MPI_DOUBLE, 0, 0, world);
            continue;
        }
        if (is_put) MPI_Put(from, len, MPI_DOUBLE, 1, 0, len, MPI_DOUBLE, window);
        else if (is_get) MPI_Get(into, len, MPI_DOUBLE, 1, 0, len, MPI_DOUBLE, window);
        else MPI_Accumulate(from, len, MPI_DOUBLE, 1, 0, len, MPI_DOUBLE, MPI_SUM, window);
        MPI_Win_flush(1, window);
    }
    times[50] = MPI_Wtime();
    for (int index = 0; index < 50; index++) times[index] = times[index + 1] - times[index];
    qsort(times, 50, sizeof *times, compare);
    if (rank == 0) printf("%f\n", (times[24] + times[25]) / 2 * 1e9 / stretch / (1 + is_ping_pong));

    MPI_Barrier(world);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    return MPI_Finalize();
}
