/* Prints one line for each OpenMP thread, in thread order: the CPUs that the kernel allows it. */
#include <omp.h>
#include <stdio.h>

static void print_allowed_cpus(void) {
    char line[4096], cpus[4096];
    FILE *status = fopen("/proc/thread-self/status", "r");
    while (fgets(line, sizeof line, status))
        if (sscanf(line, "Cpus_allowed_list: %4095s", cpus) == 1) puts(cpus);
    fclose(status);
}

int main(void) {
#pragma omp parallel
    for (int turn = 0; turn < omp_get_num_threads(); turn++) {
        if (turn == omp_get_thread_num()) print_allowed_cpus();
#pragma omp barrier
    }
    return 0;
}
